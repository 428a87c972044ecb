"""For `verl_step.py`, through `model.external_lib`: its runs start side by side, and then have the card in turn."""

import fcntl
import os
import sys
import time
from pathlib import Path

from nvfp4_plugins.seams import wraps

RUNS = 2
MODEL = Path(os.environ["TURN"])


def _take_turn(first_sync, trainer):
    trainer.replay_buffer.poll_interval = 0.1  # verl's 2 seconds would round every rollout's time up
    lock, learner = os.open(MODEL, os.O_RDONLY), trainer.actor_rollout_wg  # held until this process ends
    ready = MODEL / f"ready.{Path(os.environ['QUICKSTART_DIR']).name}"
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        ready.touch()
    except BlockingIOError:
        # Its sampler is asleep by now, so this empties the card.
        learner.to("cpu")
        learner.execute_func_rank_zero(_empty_cache)
        ready.touch()
        fcntl.flock(lock, fcntl.LOCK_EX)
        learner.to("device")
    while len(list(MODEL.glob("ready.*"))) < RUNS:
        time.sleep(0.5)
    first_sync(trainer)


def _empty_cache():
    sys.modules["torch"].cuda.empty_cache()


while not (MODEL / "written").exists():
    time.sleep(0.5)
if module := sys.modules.get("verl.trainer.ppo.v1.trainer_sync"):
    wraps(module.PPOTrainerSync, "on_init_end")(_take_turn)
