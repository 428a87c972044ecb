"""Splits the keys of a batch's decoding sequences into parts. This runs on the GPU, once for all layers.

A sequence's first part covers its first few segments, and each further part covers one segment. The parts' results are
merged through a pool of scratch slots, which the sequences share in proportion to their actual lengths. If the pool is
too small, the first parts grow.

A drafted token is a sequence with the pages of the one before it, and one more key. A few such sequences form a bundle,
whose parts serve all of them with one read of the keys.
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
"""The stride between parts, in int32 values. `read_part` and `read_bundle` list the fields."""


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
    end: tl.tensor, slot: tl.tensor, bundle: tl.tuple,
) -> None:  # fmt: skip
    fields = (sequence, token, segment, end, slot) + bundle  # noqa: RUF005
    for field in tl.static_range(len(fields)):
        tl.store(PARTS + at * FIELDS + field, fields[field], live)


@triton.jit
def read_part(PARTS: tl.tensor, part: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns a part's sequence, query token, first segment, end of keys, and scratch slot (-1 if it is unsplit)."""
    AT = PARTS + part * FIELDS
    return tl.load(AT).to(tl.int64), tl.load(AT + 1), tl.load(AT + 2), tl.load(AT + 3), tl.load(AT + 4)


@triton.jit
def read_bundle(PARTS: tl.tensor, part: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the size of a part's bundle, the first sequence's keys, and the step from its slot to the next one's.

    `read_part` gives the token and the slot of the bundle's first sequence, and the pages and the end of its last.
    """
    AT = PARTS + part * FIELDS
    return tl.load(AT + 5), tl.load(AT + 6), tl.load(AT + 7)


@triton.jit
def _follows(
    STARTS: tl.tensor, KEY_COUNTS: tl.tensor, TABLE: tl.tensor, table_width: int, sequence: tl.tensor, count: int,
    PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns whether each sequence decodes the token after the one that the sequence before it decodes."""
    both = (sequence > 0) & (sequence < count)
    token, earlier = tl.load(STARTS + sequence, both, 0), tl.load(KEY_COUNTS + sequence - 1, both, 0)
    both &= (tl.load(STARTS + sequence - 1, both, 0) == token - 1) & (
        tl.load(STARTS + sequence + 1, both, 0) == token + 1
    )
    both &= (earlier > 0) & (tl.load(KEY_COUNTS + sequence, both, 0) == earlier + 1)
    # Sequences that share a page have the same tokens up to there.
    AT = TABLE + sequence * table_width + (earlier - 1) // PAGE
    return both & (tl.load(AT, both, 0) == tl.load(AT - table_width, both, 0))


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _before(x: tl.tensor) -> tl.tensor:
    return tl.cumsum(x, 0) - x


@triton.jit(do_not_specialize=["count", "shares", "pool", "table_width"])
def _plan(
    STARTS: tl.tensor, KEY_COUNTS: tl.tensor, PARTS: tl.tensor, COUNTERS: tl.tensor, SLOTS: tl.tensor,
    TABLE: tl.tensor, table_width: int, count: int, shares: int, pool: int,
    BLOCK: tl.constexpr, BUNDLE: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.arange(0, BLOCK)
    token = tl.load(STARTS + sequence, sequence < count, 0)
    decodes = tl.load(STARTS + sequence + 1, sequence < count, 0) - token == 1
    keys = tl.load(KEY_COUNTS + sequence, decodes, 0)
    later = tl.zeros_like(keys)  # the sequences after this one in its bundle
    if BUNDLE > 1:
        follows = _follows(STARTS, KEY_COUNTS, TABLE, table_width, sequence, count, PAGE)
        place = (sequence - tl.associative_scan(tl.where(follows, 0, sequence), 0, _larger)) % BUNDLE
        for step in tl.static_range(1, BUNDLE):
            follows = _follows(STARTS, KEY_COUNTS, TABLE, table_width, sequence + step, count, PAGE)
            later += (follows & (later == step - 1) & (place + step < BUNDLE)).to(tl.int32)
        keys, decodes = keys + later, decodes & (place == 0)
    lead = tl.maximum(segments((tl.sum(tl.where(decodes, keys, 0).to(tl.int64)) // shares).to(tl.int32)), 1)
    further = tl.maximum(segments(keys) - lead, 0)
    further = (further.to(tl.int64) * pool // tl.maximum(tl.maximum(tl.sum(further), pool), 1)).to(tl.int32)
    own, slots = segments(keys) - further, tl.where(further > 0, further + 1, 0)
    slot, firsts = _before(slots), decodes.to(tl.int32)
    tl.store(SLOTS + 2 * sequence, slot, sequence < count)
    tl.store(SLOTS + 2 * sequence + 1, slots, sequence < count)
    end, zero = tl.minimum(keys, first_key(own)), tl.zeros_like(own)
    last, further = sequence + later, further * firsts
    bundle = (later + 1, keys - later, slots) if BUNDLE > 1 else ()
    _write_part(PARTS, _before(firsts), decodes, last, token, zero, end, tl.where(further > 0, slot, -1), bundle)

    short = tl.minimum(tl.maximum(SHORT_SEGMENTS - own, 0), further)
    longs_at = tl.sum(firsts) + _before(further - short) - short
    shorts_at = tl.sum(firsts + further - short) + _before(short)
    for n in range(tl.max(further)):
        at, end = tl.where(n < short, shorts_at, longs_at) + n, tl.minimum(keys, first_key(own + n + 1))
        _write_part(PARTS, at, n < further, last, token, own + n, end, slot + 1 + n, bundle)
    tl.store(COUNTERS, tl.sum(firsts + further))
    tl.store(COUNTERS + 1, 0)


def most_segments(sequences: Sequences, page: int) -> int:
    """Returns the number of segments in a sequence that fills its row of the page table. `page` is the page size."""
    keys = sequences.keys.shape[1] * page
    early = min(keys, SHORT.value * SHORT_SEGMENTS.value)
    return triton.cdiv(early, SHORT.value) + triton.cdiv(keys - early, LONG.value)


def make_plan(sequences: Sequences, shares: int, pool: int, bundle: int = 1, page: int = 0) -> Plan:
    """Launches the planning kernel, which creates at most `pool` further parts.

    A first part covers up to 1 / `shares` of all decoding keys, rounded up to whole segments, or more if the pool is
    too small. A bundle has at most `bundle` sequences, and needs the `page` size.
    """
    count = len(sequences.key_counts)
    shapes = (count + pool, FIELDS.value), (2,), (count, 2)
    plan = Plan(*(torch.empty(shape, dtype=torch.int32, device=sequences.keys.device) for shape in shapes))
    block = max(256, next_power_of_2(count))
    _plan[(1,)](
        sequences.query_starts, sequences.key_counts, *plan, sequences.keys, sequences.keys.stride(0), count, shares,
        pool, block, bundle, page if bundle > 1 else 0, num_warps=8,
    )  # fmt: skip
    return plan
