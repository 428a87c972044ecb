"""Keeps other work off the GPU while something is timed. The GPU suites and start-ups share the lock."""

import contextlib
import fcntl
from pathlib import Path

LOCK = Path(__file__).resolve().parents[1] / "outputs" / "gpu.lock"


@contextlib.contextmanager
def _held(mode):
    LOCK.parent.mkdir(exist_ok=True)
    with LOCK.open("a") as file:
        fcntl.flock(file, mode)
        yield


def shared():
    return _held(fcntl.LOCK_SH)


def exclusive():
    return _held(fcntl.LOCK_EX)
