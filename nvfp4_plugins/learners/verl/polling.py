"""Polls for finished rollouts more often than verl's every 2 seconds, which idles the GPUs in each synchronous step."""

import time
from typing import Any

from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from ...patch_points import wraps

SHORTEST = 0.1


def poll_promptly(buffer: Any) -> None:
    """Shortens the poll interval of verl's plain `ReplayBuffer`.

    Other buffers keep theirs: the asynchronous trainers also measure idle time by it, and a custom one may too.
    """
    if type(buffer) is not ReplayBuffer:
        return
    longest = buffer.poll_interval

    @wraps(buffer, "_sync_metadata_from_transfer_queue")
    def poll(own: Any) -> None:
        start = time.perf_counter()
        own()
        # A poll lists every trajectory, and must leave the queue's controller time to take new ones.
        buffer.poll_interval = min(longest, max(SHORTEST, 10 * (time.perf_counter() - start)))
