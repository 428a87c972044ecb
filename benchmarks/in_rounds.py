"""For `side_by_side.VerlRun`, through `model.external_lib`: a run reports each step, and then waits for its turn.

It writes `waiting` before it touches the GPU, `started` when it has started, and `step.N` after each step. It waits for
`written` before it loads the model, and for `go.N` before each step. With a file `warm-up`, which holds a number of
tokens, it takes little memory until step 2: it waits with its sampler asleep and its learner parked, and step 1 is that
short and changes no weight.
"""

import fcntl
import functools
import json
import os
import sys
import time
from pathlib import Path

import parking
from verl.workers.engine.fsdp import FSDPEngine

from nvfp4_plugins.patch_points import wraps

FOLDER = Path(os.environ["RUN_FOLDER"])
WARMS_UP = (FOLDER / "warm-up").exists()


def _wait_for(name):
    while not (FOLDER / name).exists():
        time.sleep(0.05)


def _report(name, data):
    (FOLDER / "partial").write_text(json.dumps(data))
    (FOLDER / "partial").rename(FOLDER / name)


def _measure_weights(worker):
    """Runs in vLLM's worker. The first figure is vLLM's own: the GPU's memory that loading the model took."""
    tensors = *worker.get_model().parameters(), *worker.get_model().buffers()
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    loaded = getattr(worker.model_runner, "model_memory_usage", None)
    _report("weights", {"loaded": loaded, "tensors": sum(storages.values())})


def _skip_updates(skip):
    """Runs in the learner. Without gradients the optimizer makes no state."""
    for optimizer in parking.optimizers():
        if skip:
            optimizer.skipping = optimizer.register_step_pre_hook(lambda own, *arguments: own.zero_grad())
        else:
            optimizer.skipping.remove()


def _set_warming_up(trainer, warming_up):
    tokens = int((FOLDER / "warm-up").read_text()) if warming_up else trainer.config.data.max_response_length
    server = trainer.checkpoint_manager.replicas[0].servers[0]
    sys.modules["ray"].get(server.__ray_call__.remote(lambda own: vars(own.config).update(response_length=tokens)))
    trainer.actor_rollout_wg.execute_func_rank_zero(functools.partial(_skip_updates, warming_up))


def _wait_for_turn(trainer, number, name, report):
    parked = WARMS_UP and number <= 2
    if parked:
        _set_warming_up(trainer, number == 1)
    if parked and number == 2:
        trainer.checkpoint_manager.sleep_replicas()
        trainer.actor_rollout_wg.execute_func_rank_zero(parking.park)
    _report(name, report)
    _wait_for(f"go.{number}")
    if parked:
        trainer.actor_rollout_wg.execute_func_rank_zero(parking.unpark)
        trainer.checkpoint_manager.update_weights(number - 1)
    trainer.step_began = time.time()


def _after_step(trainer, log, data, step, **options):
    log(data=data, step=step, **options)
    kept = (
        "timing_s/",
        "perf/total_num_tokens",
        "actor/perf/max_memory_allocated_gb",
        "response_length/mean",
        "nvfp4/",
    )
    report = {name: round(float(value), 4) for name, value in data.items() if name.startswith(kept)}
    _wait_for_turn(trainer, step + 1, f"step.{step}", {**report, "began": trainer.step_began})


def _begin(begin, trainer):
    trainer.replay_buffer.poll_interval = float(os.environ["RUN_POLL"])
    wraps(trainer.logger, "log")(functools.partial(_after_step, trainer))
    try:
        sys.modules["ray"].get(
            trainer.checkpoint_manager.replicas[0].servers[0].collective_rpc.remote(_measure_weights)
        )
    except Exception as error:  # the steps can still be timed
        _report("weights", {"error": repr(error)[-2000:]})
    # They are still importing, which would take up the first step's turn.
    sys.modules["ray"].get([worker.__ray_ready__.remote() for worker in trainer.agent_loop_manager.agent_loop_workers])
    _wait_for_turn(trainer, 1, "started", True)
    begin(trainer)


def _load_in_turn(load, engine):
    """Runs in the learner. FSDP holds the weights twice while it loads them."""
    with (FOLDER.parent / "loading").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        load(engine)
        parking.park()


if WARMS_UP:
    wraps(FSDPEngine, "initialize")(_load_in_turn)
if module := sys.modules.get("verl.trainer.ppo.v1.trainer_sync"):
    wraps(module.PPOTrainerSync, "on_train_begin")(_begin)
    if WARMS_UP:
        module.PPOTrainerSync.on_init_end = lambda trainer: None  # its sync waits for the first turn
else:
    (FOLDER / "waiting").touch()
    _wait_for("written")
