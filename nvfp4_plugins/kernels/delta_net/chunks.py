"""Finds a chunk's rows, which are among this batch's tokens or, if an earlier batch computed them, in the cache.

In these helpers, `at` holds positions in a sequence, `past` is the number of its tokens in earlier batches, and `count`
is its length so far. NEW points into this batch's tensors at position 0, and OLD points into the cache.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...operands import DELTA_CHUNK, DeltaCache, delta_head_page_size
from ...sequences import Sequences

CHUNK = tl.constexpr(DELTA_CHUNK)
head_page_size = triton.constexpr_function(delta_head_page_size)


class Batch(NamedTuple):
    """A kernel argument that describes the sequences and the cache. A tile is a chunk with a token in this batch.

    STARTS and COUNTS come from `Sequences`, and SLOTS and PAGES from `DeltaCache`. FP32_PAGES views PAGES as FP32.
    """

    STARTS: Any
    COUNTS: Any
    OWNERS: Any
    """int32 [tiles]: the sequence that each tile belongs to."""
    TILE_ENDS: Any
    """int32 [sequences]: the cumulative number of tiles."""
    SLOTS: Any
    PAGES: Any
    FP32_PAGES: Any
    page_step: Any


def batch_of(x: Tensor, sequences: Sequences, cache: DeltaCache | None, tiled: bool = True) -> Batch:
    """Builds the `Batch` for x [tokens, channels]. Decode needs no tiles, and passes `tiled=False`.

    Fields that the launch does not read hold placeholder tensors. The number of tiles is an upper bound, so the last
    ones may be idle.
    """
    starts, counts = sequences.query_starts, sequences.key_counts

    def tiles() -> tuple[Tensor, Tensor]:
        new = torch.minimum(starts.diff(), counts)
        each = ((counts - 1) // DELTA_CHUNK - (counts - new) // DELTA_CHUNK + 1) * (new > 0)
        ends, most = each.cumsum(0, dtype=torch.int32), len(x) // DELTA_CHUNK + len(counts) * (2 if cache else 1)
        every = torch.arange(most, dtype=torch.int32, device=x.device)
        return torch.searchsorted(ends[:-1], every, right=True, out_int32=True), ends

    owners, ends = sequences.once(("delta net", cache is None), tiles) if tiled else (counts, counts)
    pages, slots = cache or (x.new_empty(1, 16), counts)
    return Batch(starts, counts, owners, ends, slots, pages, pages.view(torch.float32), pages.stride(0))


@triton.jit
def span(batch: Batch, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the row that the sequence's position 0 would have in this batch, and its `past` and `count`."""
    start, end = tl.load(batch.STARTS + sequence), tl.load(batch.STARTS + sequence + 1)
    count = tl.load(batch.COUNTS + sequence)
    return (end - count).to(tl.int64), tl.maximum(count - (end - start), 0), count


@triton.jit
def first_position(batch: Batch, sequence: tl.tensor, tile: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Returns the position in its sequence at which a tile starts. For an idle tile it is `count` or more."""
    return ((count + (CHUNK - 1)) // CHUNK + tile - tl.load(batch.TILE_ENDS + sequence)) * CHUNK


@triton.jit
def page_of(batch: Batch, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the index of a sequence's cache page, and whether it may be written."""
    slot = tl.load(batch.SLOTS + sequence)
    return tl.maximum(slot, 0).to(tl.int64), slot >= 0


@triton.jit
def head_page(batch: Batch, page: tl.tensor, head: tl.tensor, D: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns pointers to a head's cached state and decays (FP32), and its keys, residuals and inverse (BF16)."""
    STATE = batch.FP32_PAGES + tl.multiple_of(page * (batch.page_step // 2), 8) + head * (head_page_size(D) // 2)
    KEYS = batch.PAGES + page * batch.page_step + head * head_page_size(D) + 2 * (D * D + CHUNK)
    return STATE, STATE + D * D, KEYS, KEYS + CHUNK * D, KEYS + 2 * CHUNK * D


@triton.jit
def new_rows(
    NEW: tl.tensor, STEP: tl.constexpr, at: tl.tensor, past: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Loads [positions, WIDTH] from rows of stride STEP, with zeros for the tokens that are not in this batch."""
    rows = at[:, None]
    return tl.load(NEW + rows.to(tl.int64) * STEP + tl.arange(0, WIDTH)[None, :], (rows >= past) & (rows < count), 0.0)


@triton.jit
def rows(
    NEW: tl.tensor, STEP: tl.constexpr, OLD: tl.tensor, at: tl.tensor, past: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, CACHED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Does what `new_rows` does, but if CACHED it loads the tokens of earlier batches from OLD, [CHUNK, WIDTH]."""
    found = new_rows(NEW, STEP, at, past, count, WIDTH)
    if CACHED:
        old = at[:, None] < tl.minimum(past, count)
        kept = tl.load(OLD + (at % CHUNK)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], old, 0.0)
        found = tl.where(old, kept, found)
    return found


@triton.jit
def new_gates(NEW: tl.tensor, HEADS: tl.constexpr, at: tl.tensor, past: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Loads one head's log-decays or strengths from FP32 [tokens, HEADS], with zeros for tokens not in this batch."""
    return tl.load(NEW + at.to(tl.int64) * HEADS, (at >= past) & (at < count), 0.0)


@triton.jit
def running_decays(
    NEW: tl.tensor, HEADS: tl.constexpr, OLD: tl.tensor, at: tl.tensor, past: tl.tensor, count: tl.tensor,
    CACHED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns G, the running sum of a chunk's log-decays, as FP32 [CHUNK]. It never increases along the chunk.

    The sum is taken in fixed point, so its order does not matter.
    """
    each = new_gates(NEW, HEADS, at, past, count)
    if CACHED:
        each = tl.where(at < past, tl.load(OLD + at % CHUNK, at < past, 0.0), each)
    # A decay of exp(-64) already erases the state, and a lower log-decay would cost the later tokens their precision.
    fixed = (tl.maximum(each, -64.0) * 4294967296.0).to(tl.int64)
    return tl.cumsum(fixed, 0).to(tl.float32) * (1.0 / 4294967296.0)


@triton.jit
def fades(later: tl.tensor, earlier: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """Returns the decay matrix F = exp(later - earlier) from its rows' and columns' G, and 0 where not `visible`."""
    return tl.where(visible, tl.exp(later - earlier), 0.0)
