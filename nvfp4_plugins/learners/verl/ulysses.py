"""Strict attention under verl's Ulysses sequence parallelism. Every other strict operation is per token."""

import functools
from typing import Any

from torch import Tensor
from verl.utils import ulysses

from ...decoder.blocks import Attention
from ...models.batches import find_sequences
from ...models.recompute import KeptAttention
from ...models.strict import Attend


def attend_across_ranks(model: Any, position_ids: Tensor) -> Attend | None:
    """From this rank's slice of the packed positions. None without sequence parallelism."""
    group = ulysses.get_ulysses_sequence_parallel_group()
    if group is None or group.size() == 1:
        return None
    positions = ulysses.all_gather_tensor(position_ids[0].contiguous(), group)[None]
    return functools.partial(_attend, KeptAttention(model, find_sequences(positions, None, positions, None)), group)


def _attend(run: KeptAttention, group: Any, block: Attention, q: Tensor, k: Tensor, v: Tensor, cache: None) -> Tensor:
    """Trades this rank's tokens of all heads for all tokens of its own heads, and back."""
    copies = max(1, group.size() // k.shape[1])
    k, v = (x.repeat_interleave(copies, 1) for x in (k, v))
    q, k, v = (ulysses.gather_seq_scatter_heads(x, seq_dim=0, head_dim=1, group=group) for x in (q, k, v))
    return ulysses.gather_heads_scatter_seq(run(block, q, k, v), head_dim=1, seq_dim=0, group=group)
