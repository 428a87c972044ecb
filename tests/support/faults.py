"""Plants faults in a real verl run. `model.external_lib` imports this, and PLANTED_FAULTS says which and when."""

import functools
import sys

import ray
import torch
from broken_sync import FAULTS

from nvfp4_plugins.errors import SyncError
from nvfp4_plugins.models.replay import _ForcedChoice
from nvfp4_plugins.patch_points import wraps


def expect_noticed(kind, sync, error):
    try:
        sync()
    except error as raised:
        assert "a sync was skipped" in str(raised)
        print(f"NOTICED {kind}", flush=True)


def pretend_to_export(worker):
    sys.modules["nvfp4_plugins.learners.verl.hooked"].status.exports += 1


def lose_the_stream(trainer):
    ray.get([worker.__ray_call__.remote(pretend_to_export) for worker in trainer.actor_rollout_wg.workers])


def flip_codes(worker):
    """Runs in the sampler, behind the sync's back."""
    from nvfp4_plugins.samplers.weights import expert_stores

    expert_stores(worker.get_model())[0].parts()["down_proj", "codes"].data ^= 0x88


def corrupt_last(batch):
    """The last row of verl's order is in the last mini-batch."""
    from nvfp4_plugins.learners.verl.batches import fetch, store

    data = fetch(batch, "rollout_log_probs")
    *rows, last = data["rollout_log_probs"].unbind()
    data["rollout_log_probs"] = torch.nested.as_nested_tensor([*rows, last - 0.001], layout=torch.jagged)
    store(batch, data)


def report_loops(trainer, server):
    engine = ray.get(server.__ray_call__.remote(lambda own: type(getattr(own, "engine", None)).__name__))
    print(f"LOOPS {engine}, polled every {trainer.replay_buffer.poll_interval} s", flush=True)


def plant(trainer_class):
    @wraps(trainer_class, "_compute_old_log_prob")
    def _(compute, trainer, batch, metrics):
        if trainer.global_steps >= FAULTS.get("corrupt_last_from", torch.inf):
            corrupt_last(batch)
        return compute(trainer, batch, metrics)

    sync = trainer_class._sync

    def faulty(trainer, manager, *update):
        if trainer.trainer_mode != "sync":
            trainer.replay_buffer.poll_interval = 0.1  # verl would idle for up to 2 seconds in each step
        for replica in manager.replicas:
            report_loops(trainer, replica.servers[0])
        sync_by = functools.partial(sync, trainer, manager)
        if trainer.global_steps == FAULTS.get("skip_sync"):
            expect_noticed("learner", lambda: sync_by(lambda: None), SyncError)
            expect_noticed("sampler", lambda: sync_by(lambda: lose_the_stream(trainer)), Exception)
        step = sync_by(*update)
        if trainer.global_steps == FAULTS.get("corrupt_sampler"):
            server = manager.replicas[0].servers[0]
            ray.get(server.collective_rpc.remote(flip_codes))
        return step

    trainer_class._sync = faulty


if trainer := sys.modules.get("nvfp4_plugins.learners.verl.trainer"):
    plant(trainer.Trainer)


if FAULTS.get("editing_loop"):
    from verl.experimental.agent_loop.agent_loop import register
    from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

    @register("editing")
    class EditingLoop(SingleTurnAgentLoop):
        """Trains on another prompt than it sampled from. Nothing in its trajectories shows a custom loop."""

        async def run(self, sampling_params, **row):
            output = await super().run(sampling_params, **row)
            output.prompt_ids = [2, *output.prompt_ids]
            return output

    @register("penalized")
    class PenalizedLoop(SingleTurnAgentLoop):
        async def run(self, sampling_params, **row):
            return await super().run({**sampling_params, "presence_penalty": 0.5}, **row)


if FAULTS.get("count_replays"):

    @wraps(_ForcedChoice, "__torch_function__")
    def _(forced, choice, function, types, args=(), kwargs=None):
        result = forced(choice, function, types, args, kwargs)
        if function is torch.topk and not args[0].requires_grad:
            own, used = (
                ids.sort().values[choice._known] for ids in (function(*args, **kwargs).indices, result.indices)
            )
            print(f"REPLAYED, {(own == used).all(-1).float().mean()} as its own", flush=True)
        return result


if FAULTS.get("copy_snapshots"):
    from verl.utils import fsdp_utils

    @wraps(fsdp_utils, "fsdp2_sharded_save_to_cpu")
    def _(save, model):
        """verl takes `.cpu()` for a copy, which it is only on a GPU."""
        state, spec = save(model)
        return {name: (shard.clone(), layout) for name, (shard, layout) in state.items()}, spec
