"""Describes verl's Ulysses sequence parallelism to a plugin's scorer."""

import functools

from verl.utils import ulysses

from ...plugins.hookspecs import SequenceShards


def sequence_shards() -> SequenceShards | None:
    """Returns verl's collectives over the current Ulysses group, or None without sequence parallelism."""
    group = ulysses.get_ulysses_sequence_parallel_group()
    if group is None or group.size() == 1:
        return None
    return SequenceShards(
        group.rank(),
        group.size(),
        all_gather=lambda own: ulysses.all_gather_tensor(own.contiguous(), group),
        to_heads=functools.partial(ulysses.gather_seq_scatter_heads, seq_dim=0, head_dim=1, group=group),
        to_tokens=functools.partial(ulysses.gather_heads_scatter_seq, head_dim=1, seq_dim=0, group=group),
    )
