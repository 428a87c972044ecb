"""Strict attention under verl's Ulysses sequence parallelism. Every other strict operation is per token."""

import functools
from typing import Any

from torch import Tensor
from verl.utils import ulysses

from ...decoder.blocks import Attention, LatentAttention
from ...models.batches import find_sequences
from ...models.recompute import KeptAttention
from ...models.strict import Attend


def attend_across_ranks(model: Any, position_ids: Tensor) -> Attend | None:
    """Returns an attention function that spans the Ulysses ranks, or None without sequence parallelism.

    `position_ids` is this rank's slice of the packed positions, [1, tokens]. All ranks must call it.
    """
    group = ulysses.get_ulysses_sequence_parallel_group()
    if group is None or group.size() == 1:
        return None
    positions = ulysses.all_gather_tensor(position_ids[0].contiguous(), group)[None]
    return functools.partial(_attend, KeptAttention(model, find_sequences(positions, None, positions, None)), group)


def _attend(
    run: KeptAttention,
    group: Any,
    block: Attention | LatentAttention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Runs attention between two all-to-alls: from sequence shards to head shards, and back."""

    def all_tokens(x: Tensor) -> Tensor:
        x = x.repeat_interleave(group.size() // x.shape[1], 1) if x.shape[1] < group.size() else x
        return ulysses.gather_seq_scatter_heads(x, seq_dim=0, head_dim=1, group=group)

    def own_heads(weight: Tensor) -> Tensor:
        return weight.chunk(group.size())[group.rank()]

    if isinstance(block, LatentAttention):
        out = run(block, all_tokens(q), all_tokens(k[:, None])[:, 0], own_heads(v))
    else:
        out = run(block, all_tokens(q), all_tokens(k), all_tokens(v), None if sinks is None else own_heads(sinks))
    return ulysses.gather_heads_scatter_seq(out, head_dim=1, seq_dim=0, group=group)
