"""verl looks for finished rollouts every 2 seconds, so in each synchronous step the GPUs idle for 1 on average."""

import time
from typing import Any

from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from ...seams import wraps

SHORTEST = 0.1


def poll_promptly(buffer: Any) -> None:
    """The asynchronous trainers also judge idle time by the interval, so theirs stays, as does a custom sampler's."""
    if type(buffer) is not ReplayBuffer:
        return
    longest = buffer.poll_interval

    @wraps(buffer, "_sync_metadata_from_transfer_queue")
    def poll(own: Any) -> None:
        start = time.perf_counter()
        own()
        # A poll lists every trajectory, and must leave the queue's controller time to take new ones.
        buffer.poll_interval = min(longest, max(SHORTEST, 10 * (time.perf_counter() - start)))
