"""Plants faults in a real verl run. `model.external_lib` imports this, and PLANTED_FAULTS says which and when."""

import json
import os
import sys

import ray

from nvfp4_plugins.errors import SyncError

FAULTS = json.loads(os.environ.get("PLANTED_FAULTS", "{}"))


def expect_noticed(kind, sync, error):
    try:
        sync()
    except error as raised:
        assert "a sync was skipped" in str(raised)
        print(f"NOTICED {kind}", flush=True)


def pretend_to_export(worker):
    sys.modules["nvfp4_plugins.learners.verl.engine"]._status.exports += 1


def lose_the_stream(trainer):
    ray.get([worker.__ray_call__.remote(pretend_to_export) for worker in trainer.actor_rollout_wg.workers])


def flip_codes(worker):
    """Runs in the sampler, behind the sync's back."""
    from nvfp4_plugins.samplers.vllm.sync import expert_stores

    expert_stores(worker.get_model())[0].parts()["down_proj", "codes"].data ^= 0x88


def plant(trainer_class):
    sync = trainer_class._sync

    def faulty(trainer, update):
        if trainer.global_steps == FAULTS.get("skip_sync"):
            expect_noticed("learner", lambda: sync(trainer, lambda: None), SyncError)
            expect_noticed("sampler", lambda: sync(trainer, lambda: lose_the_stream(trainer)), Exception)
        step = sync(trainer, update)
        if trainer.global_steps == FAULTS.get("corrupt_sampler"):
            server = trainer.checkpoint_manager.replicas[0].servers[0]
            ray.get(server.collective_rpc.remote(flip_codes))
        return step

    trainer_class._sync = faulty


if trainer := sys.modules.get("nvfp4_plugins.learners.verl.trainer"):
    plant(trainer.Trainer)
