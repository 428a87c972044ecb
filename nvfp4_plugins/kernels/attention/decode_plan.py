"""Splits the keys of a batch's decoding sequences into parts. This runs on the GPU, once for all layers.

A sequence's first part covers its first few segments, and each further part covers one segment. The parts' results are
merged through a pool of scratch slots, which the sequences share in proportion to their actual lengths. If the pool is
too small, the first parts grow.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...sequences import Sequences
from ..sizes import next_power_of_2
from .softmax import LONG, SHORT, SHORT_SEGMENTS, first_key, segments

FIELDS = tl.constexpr(8)
"""The stride between parts, in int32 values. `read_part` lists the fields."""


class Plan(NamedTuple):
    """The parts of a decode step, and the scratch slots through which they are merged."""

    parts: Tensor
    """int32 [sequences + pool, FIELDS], longest kind first: first parts, long segments and then short segments."""
    counters: Tensor
    """int32 [2]: the number of parts, and the number of jobs that programs have taken after their first one."""
    slots: Tensor
    """int32 [sequences, 2]: each sequence's first scratch slot and its number of slots, which is 0 if it is unsplit."""


@triton.jit
def _write_part(
    PARTS: tl.tensor, at: tl.tensor, live: tl.tensor, sequence: tl.tensor, token: tl.tensor, segment: tl.tensor,
    end: tl.tensor, slot: tl.tensor,
) -> None:  # fmt: skip
    fields = sequence, token, segment, end, slot
    for field in tl.static_range(len(fields)):
        tl.store(PARTS + at * FIELDS + field, fields[field], live)


@triton.jit
def read_part(PARTS: tl.tensor, part: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns a part's sequence, query token, first segment, end of keys, and scratch slot (-1 if it is unsplit)."""
    AT = PARTS + part * FIELDS
    return tl.load(AT).to(tl.int64), tl.load(AT + 1), tl.load(AT + 2), tl.load(AT + 3), tl.load(AT + 4)


@triton.jit
def _before(x: tl.tensor) -> tl.tensor:
    return tl.cumsum(x, 0) - x


@triton.jit(do_not_specialize=["count", "shares", "pool"])
def _plan(
    STARTS: tl.tensor, KEY_COUNTS: tl.tensor, PARTS: tl.tensor, COUNTERS: tl.tensor, SLOTS: tl.tensor,
    count: int, shares: int, pool: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.arange(0, BLOCK)
    token = tl.load(STARTS + sequence, sequence < count, 0)
    decodes = tl.load(STARTS + sequence + 1, sequence < count, 0) - token == 1
    keys = tl.load(KEY_COUNTS + sequence, decodes, 0)
    lead = tl.maximum(segments((tl.sum(keys.to(tl.int64)) // shares).to(tl.int32)), 1)
    further = tl.maximum(segments(keys) - lead, 0)
    further = (further.to(tl.int64) * pool // tl.maximum(tl.maximum(tl.sum(further), pool), 1)).to(tl.int32)
    own, slots = segments(keys) - further, tl.where(further > 0, further + 1, 0)
    slot, firsts = _before(slots), decodes.to(tl.int32)
    tl.store(SLOTS + 2 * sequence, slot, sequence < count)
    tl.store(SLOTS + 2 * sequence + 1, slots, sequence < count)
    end, zero = tl.minimum(keys, first_key(own)), tl.zeros_like(own)
    _write_part(PARTS, _before(firsts), decodes, sequence, token, zero, end, tl.where(further > 0, slot, -1))

    short = tl.minimum(tl.maximum(SHORT_SEGMENTS - own, 0), further)
    longs_at = tl.sum(firsts) + _before(further - short) - short
    shorts_at = tl.sum(firsts + further - short) + _before(short)
    for n in range(tl.max(further)):
        at, end = tl.where(n < short, shorts_at, longs_at) + n, tl.minimum(keys, first_key(own + n + 1))
        _write_part(PARTS, at, n < further, sequence, token, own + n, end, slot + 1 + n)
    tl.store(COUNTERS, tl.sum(firsts + further))
    tl.store(COUNTERS + 1, 0)


def most_segments(sequences: Sequences, page: int) -> int:
    """Returns the number of segments in a sequence that fills its row of the page table. `page` is the page size."""
    keys = sequences.keys.shape[1] * page
    early = min(keys, SHORT.value * SHORT_SEGMENTS.value)
    return triton.cdiv(early, SHORT.value) + triton.cdiv(keys - early, LONG.value)


def make_plan(sequences: Sequences, shares: int, pool: int) -> Plan:
    """Launches the planning kernel, which creates at most `pool` further parts.

    A first part covers up to 1 / `shares` of all decoding keys, rounded up to whole segments, or more if the pool is
    too small.
    """
    count = len(sequences.key_counts)
    shapes = (count + pool, FIELDS.value), (2,), (count, 2)
    plan = Plan(*(torch.empty(shape, dtype=torch.int32, device=sequences.keys.device) for shape in shapes))
    block = max(256, next_power_of_2(count))
    _plan[(1,)](sequences.query_starts, sequences.key_counts, *plan, count, shares, pool, block, num_warps=8)
    return plan
