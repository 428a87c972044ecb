"""For `side_by_side.VerlRun`, through `model.external_lib`: a run reports each step, and then waits for its turn.

It writes `waiting` before it touches the GPU, `weights` when it has started, and `step.N` after each step. It waits for
`written` before it loads the model, and for `go.N` before each step. `park.N` makes it free memory after that step.
"""

import functools
import gc
import json
import os
import sys
import time
from pathlib import Path

from nvfp4_plugins.seams import wraps

FOLDER = Path(os.environ["RUN_FOLDER"])


def _wait_for(name):
    while not (FOLDER / name).exists():
        time.sleep(0.05)


def _report(name, data):
    (FOLDER / "partial").write_text(json.dumps(data))
    (FOLDER / "partial").rename(FOLDER / name)


def _measure_weights(worker):
    """Runs in vLLM's worker. The first figure is vLLM's own: the card's memory that loading the model took."""
    tensors = *worker.get_model().parameters(), *worker.get_model().buffers()
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    loaded = getattr(worker.model_runner, "model_memory_usage", None)
    _report("weights", {"loaded": loaded, "tensors": sum(storages.values())})


def _drop_optimizer_state():
    """Runs in the learner. The optimizer makes its state anew in the next update, within milliseconds."""
    torch = sys.modules["torch"]
    for optimizer in (found for found in gc.get_objects() if issubclass(type(found), torch.optim.Optimizer)):
        optimizer.state.clear()
    torch.cuda.empty_cache()


def _after_step(trainer, log, data, step, **options):
    log(data=data, step=step, **options)
    if (FOLDER / f"park.{step}").exists():
        trainer.actor_rollout_wg.execute_func_rank_zero(_drop_optimizer_state)
    kept = ("timing_s/", "perf/total_num_tokens", "actor/perf/max_memory_allocated_gb", "nvfp4/")
    _report(f"step.{step}", {name: round(float(value), 4) for name, value in data.items() if name.startswith(kept)})
    _wait_for(f"go.{step + 1}")


def _begin(begin, trainer):
    trainer.replay_buffer.poll_interval = float(os.environ["RUN_POLL"])
    wraps(trainer.logger, "log")(functools.partial(_after_step, trainer))
    try:
        sys.modules["ray"].get(
            trainer.checkpoint_manager.replicas[0].servers[0].collective_rpc.remote(_measure_weights)
        )
    except Exception as error:  # the steps can still be timed
        _report("weights", {"error": repr(error)[-2000:]})
    _wait_for("go.1")
    begin(trainer)


if module := sys.modules.get("verl.trainer.ppo.v1.trainer_sync"):
    wraps(module.PPOTrainerSync, "on_train_begin")(_begin)
else:
    (FOLDER / "waiting").touch()
    _wait_for("written")
