"""verl's real training worker on Megatron, without Ray or a sampler. Spawned processes must be able to import this."""

import contextlib
import functools
import json
import os
from statistics import mean
from unittest import mock

import megatron_setup
import torch
from helpers import DEVICE, same_bits
from runs import ACTOR, MODEL, ROLLOUT
from samplers import Holder
from transformers import AutoConfig

from nvfp4_plugins import ExecutionSpec, convert, record
from nvfp4_plugins.models.layout import auto_class
from nvfp4_plugins.plugins.manager import split_command_line

SEQUENCES, PROMPT, RESPONSE = 8, 4, 12
TOKENS = 14
"""The tokenizer's size. The model's vocabulary is padded beyond it."""
SPEC = ExecutionSpec(alignment="experts", bf16_last_layers=0.25)


def configured(*arguments):
    from hydra import compose, initialize_config_module

    from nvfp4_plugins.learners.verl import driver

    requests, overrides = split_command_line(
        ["model_engine=megatron", f"{ROLLOUT}.name=vllm", *arguments, "--plugin", "nvfp4"]
    )
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides)
    driver.configure(config, requests, overrides)
    return config


def small(folder, *settings, alignment="experts"):
    return configured(
        f"{MODEL}.path={folder}/model",
        f"{ACTOR}.optim.lr=1e-3",
        f"{ACTOR}.optim.total_training_steps=10",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=2",
        f"--nvfp4=bf16_last_layers={SPEC.bf16_last_layers}",
        f"--nvfp4=alignment={alignment}",
        *megatron_setup.WITHOUT_TE,
        *settings,
    )


def start_worker(config):
    """As `ActorRolloutRefWorker.init_model` does."""
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.config import TrainingWorkerConfig
    from verl.workers.engine_workers import TrainingWorker
    from verl.workers.utils.losses import ppo_loss

    from nvfp4_plugins.learners.verl.job import current_job

    os.environ.update(config.ray_kwargs.ray_init.runtime_env.env_vars)
    current_job.cache_clear()
    model, actor = (omega_conf_to_dataclass(config.actor_rollout_ref[part]) for part in ("model", "actor"))
    actor.engine.use_dynamic_bsz = False
    actor.engine.micro_batch_size_per_gpu = actor.engine.infer_micro_batch_size_per_gpu = 2
    parts = {"engine_config": actor.engine, "optimizer_config": actor.optim, "checkpoint_config": actor.checkpoint}
    worker = TrainingWorker(TrainingWorkerConfig(model_type="language_model", model_config=model, **parts))
    worker.reset()
    worker.set_loss_fn(functools.partial(ppo_loss, config=actor))
    return worker


def batch(ids, **fields):
    from tensordict import TensorDict
    from verl.utils import tensordict_utils

    count, length = ids.shape
    tensors = {name: value for name, value in fields.items() if torch.is_tensor(value)} | {
        "input_ids": ids,
        "prompts": ids[:, :PROMPT],
        "responses": ids[:, PROMPT:],
        "position_ids": torch.arange(length).repeat(count, 1),
        **dict.fromkeys(("response_mask", "loss_mask"), torch.ones_like(ids[:, PROMPT:])),
    }
    nested = {name: torch.nested.as_nested_tensor(list(rows), layout=torch.jagged) for name, rows in tensors.items()}
    data = TensorDict(nested, batch_size=count)
    others = {name: value for name, value in fields.items() if name not in tensors}
    sizes = {"global_token_num": [length] * count, "global_batch_size": count}
    tensordict_utils.assign_non_tensor(data, **{"temperature": 1.0} | sizes | others)
    return data


def score(worker, ids, **fields):
    """The responses' log-probabilities, on every rank. Every rank is given the same sequences."""
    output, ranks = (
        worker.infer_batch(batch(ids, compute_loss=False, **fields)),
        [None] * torch.distributed.get_world_size(),
    )
    own = None if output is None else output["log_probs"].values().view(ids.shape)[:, PROMPT - 1 : -1]
    torch.distributed.all_gather_object(ranks, own)
    return next(values for values in ranks if values is not None).float()


@torch.no_grad()
def twin_scores(model, ids):
    """transformers' log-probabilities over the ids that vLLM may sample under verl, and the routes that it took."""
    routes, ids = [], ids.to(DEVICE)
    layers = [layer.mlp.experts for layer in model.model.layers]
    hooks = [layer.register_forward_pre_hook(lambda module, inputs: routes.append(inputs[1])) for layer in layers]
    scores = model(ids).logits[..., :TOKENS].float().log_softmax(-1)[:, :-1].gather(-1, ids[:, 1:, None])
    for hook in hooks:
        hook.remove()
    return scores[:, PROMPT - 1 :, 0].cpu(), torch.stack(routes, 1).unflatten(0, ids.shape).cpu()


def load(path, config_path=None):
    config = AutoConfig.from_pretrained(config_path or path)
    return auto_class(config).from_pretrained(path, config=config, dtype=torch.bfloat16).to(DEVICE)


def sync(worker, holder):
    holder.take((name, tensor.clone()) for name, tensor in worker.engine.get_per_tensor_param()[0])


@contextlib.contextmanager
def comparing(worker, holder):
    """Yields a list that says, for each call of the learner's experts, whether the sampler has the same bits."""
    from nvfp4_plugins.learners.megatron.experts import moe_layers

    def compare(index, held, module, inputs, output):
        rows, counts, probs = inputs
        ids = torch.tensor(held).repeat_interleave(counts.cpu()).to(DEVICE)
        equal.append(same_bits(output[0], holder.stores[index].packed()(rows, ids[:, None], probs[:, None])))

    equal = []
    with contextlib.ExitStack() as hooks:
        for index, layer in moe_layers(worker.engine.module).items():
            hook = functools.partial(compare, index, layer.local_expert_indices)
            hooks.enter_context(layer.experts.register_forward_hook(hook))
        yield equal


def observe(folder, name, *settings):
    """Scores, syncs, trains, syncs, saves and resumes. Returns what a test should look at."""
    from megatron.core import parallel_state

    from nvfp4_plugins.learners.verl.hooked import take_first_update, take_status

    replaying = f"{ACTOR}.megatron.router_replay.mode=R3", f"{ROLLOUT}.enable_rollout_routing_replay=True"
    config = small(folder, *replaying, "algorithm.rollout_correction.bypass_mode=True", *settings)
    seen = {}
    worker, plain, twin = start_worker(config), load(folder / "model"), convert(load(folder / "model"), SPEC)
    ids = torch.randint(2, TOKENS, (SEQUENCES, PROMPT + RESPONSE), generator=torch.Generator().manual_seed(0))
    want, routes = twin_scores(twin, ids)
    replay = {"routed_experts": routes, "enable_routing_replay": True}
    got = score(worker, ids, **replay)
    seen["gap"] = (got - want).abs().mean().item()
    seen["gap to BF16"] = (got - twin_scores(plain, ids)[0]).abs().mean().item()
    seen["gap on other routes"] = (
        (score(worker, ids, **replay | {"routed_experts": (routes + 1) % 4}) - want).abs().mean().item()
    )

    first, holder = Holder(twin, SPEC), Holder(twin, SPEC)
    sync(worker, first)
    seen["holds the first weights"] = first.holds(plain)
    for _ in range(2):
        fields = {"old_log_probs": got, "rollout_log_probs": want, "advantages": torch.ones_like(got)}
        worker.train_batch(batch(ids, **fields, **replay))
    with comparing(worker, first) as stale:
        sync(worker, holder)
        with comparing(worker, holder) as fresh:
            trained = score(worker, ids, **replay)
    seen["the sampler's bits"], seen["a stale sampler's bits"] = mean(fresh), mean(stale)
    status = take_status()
    seen |= {"clipped": status.clipped_shares, "changed": status.export_statistics["changed_fraction"]}
    seen["first update"] = sum(same_bits(one.learner.float(), row) for one in take_first_update() for row in got)
    seen["replicas"] = worker.engine.get_data_parallel_size()
    seen["gain"] = (trained - got).mean().item()

    print(f"{name}, before its checkpoints: {seen}", flush=True)
    worker.save_checkpoint(str(folder / name), global_step=1)
    seen["holds the trained weights"] = holder.holds(load(folder / name / "model/huggingface"))
    seen["holds stale weights"] = holder.holds(plain)
    # In Megatron's own format, which verl otherwise takes only if the first weights came in it too.
    worker.engine.checkpoint_mananager.use_dist_checkpointing = True
    worker.save_checkpoint(str(sharded := folder / f"{name} sharded"), global_step=1)
    configs = (json.loads((path / "model/huggingface/config.json").read_text()) for path in (folder / name, sharded))
    seen["record"] = all(record.read_record(config[record.KEY]) == SPEC for config in configs)
    worker.train_batch(batch(ids, **fields, **replay))
    worker.load_checkpoint(str(sharded))
    seen["resumes"] = same_bits(score(worker, ids, **replay), trained)
    take_status(), take_first_update()
    parallel_state.destroy_model_parallel()
    return seen


def export(folder, name, *settings):
    """Whether the sampler gets the model's weights, and then has the learner's bits."""
    worker, model = start_worker(small(folder, *settings)), load(folder / "model")
    sync(worker, holder := Holder(model, SPEC))
    with comparing(worker, holder) as equal:
        score(worker, torch.randint(2, TOKENS, (SEQUENCES, PROMPT + RESPONSE)))
    return holder.holds(model), mean(equal)


def export_own_experts(folder, name, size):
    """Whether this rank's sampler rank gets its weights, and the share of the experts' bytes that crossed stages."""
    from megatron.core import parallel_state

    from nvfp4_plugins.learners.megatron import export

    learner = (f"{ACTOR}.megatron.{kind}_model_parallel_size=2" for kind in ("pipeline", "expert"))
    sampler = (f"{ROLLOUT}.{kind}_parallel_size={size}" for kind in ("tensor_model", "expert"))
    worker, model = start_worker(small(folder, *learner, *sampler)), load(folder / "model")
    holder = Holder(model, SPEC, torch.distributed.get_rank() % size, size)
    with mock.patch.object(export, "distributed", wraps=torch.distributed) as calls:
        sync(worker, holder)
    parallel_state.destroy_model_parallel()
    whole = size * sum(part.nbytes for store in holder.stores.values() for part in store.parts().values())
    return holder.holds(model), sum(call.args[0].nbytes for call in calls.broadcast.call_args_list) / whole
