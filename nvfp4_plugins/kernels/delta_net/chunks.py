"""Where a chunk's rows are: among this batch's tokens, or in the cache if an earlier batch computed them."""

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
    """A kernel's argument. A tile is a chunk that has a token of this batch."""

    STARTS: Any
    COUNTS: Any
    OWNERS: Any
    """Each tile's sequence."""
    TILE_ENDS: Any
    SLOTS: Any
    PAGES: Any
    FP32_PAGES: Any
    page_step: Any


def batch_of(x: Tensor, sequences: Sequences, cache: DeltaCache | None, tiled: bool = True) -> Batch:
    """What a launch does not read is filled with other tensors. There may be idle tiles at the end."""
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
    """The row that the sequence's first token would have in this batch, its earlier tokens, and all its tokens."""
    start, end = tl.load(batch.STARTS + sequence), tl.load(batch.STARTS + sequence + 1)
    count = tl.load(batch.COUNTS + sequence)
    return (end - count).to(tl.int64), tl.maximum(count - (end - start), 0), count


@triton.jit
def first_position(batch: Batch, sequence: tl.tensor, tile: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Of a tile, in its sequence. For an idle tile it is `count` or more."""
    return ((count + (CHUNK - 1)) // CHUNK + tile - tl.load(batch.TILE_ENDS + sequence)) * CHUNK


@triton.jit
def page_of(batch: Batch, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The number of a sequence's page, and whether it may be written."""
    slot = tl.load(batch.SLOTS + sequence)
    return tl.maximum(slot, 0).to(tl.int64), slot >= 0


@triton.jit
def head_page(batch: Batch, page: tl.tensor, head: tl.tensor, D: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A head's state, decays, keys, residuals and inverse."""
    STATE = batch.FP32_PAGES + tl.multiple_of(page * (batch.page_step // 2), 8) + head * (head_page_size(D) // 2)
    KEYS = batch.PAGES + page * batch.page_step + head * head_page_size(D) + 2 * (D * D + CHUNK)
    return STATE, STATE + D * D, KEYS, KEYS + CHUNK * D, KEYS + 2 * CHUNK * D


@triton.jit
def new_rows(
    NEW: tl.tensor, STEP: tl.constexpr, at: tl.tensor, past: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The rows at these positions, with zeros for tokens of other batches. NEW is that of position 0."""
    rows = at[:, None]
    return tl.load(NEW + rows.to(tl.int64) * STEP + tl.arange(0, WIDTH)[None, :], (rows >= past) & (rows < count), 0.0)


@triton.jit
def rows(
    NEW: tl.tensor, STEP: tl.constexpr, OLD: tl.tensor, at: tl.tensor, past: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, CACHED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `new_rows`, with those of earlier batches from the cache."""
    found = new_rows(NEW, STEP, at, past, count, WIDTH)
    if CACHED:
        old = at[:, None] < tl.minimum(past, count)
        kept = tl.load(OLD + (at % CHUNK)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], old, 0.0)
        found = tl.where(old, kept, found)
    return found


@triton.jit
def new_gates(NEW: tl.tensor, HEADS: tl.constexpr, at: tl.tensor, past: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(NEW + at.to(tl.int64) * HEADS, (at >= past) & (at < count), 0.0)


@triton.jit
def running_decays(
    NEW: tl.tensor, HEADS: tl.constexpr, OLD: tl.tensor, at: tl.tensor, past: tl.tensor, count: tl.tensor,
    CACHED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """G of a chunk. The sum is in fixed point, so that its order does not show. It never rises."""
    each = new_gates(NEW, HEADS, at, past, count)
    if CACHED:
        each = tl.where(at < past, tl.load(OLD + at % CHUNK, at < past, 0.0), each)
    # A decay of exp(-64) leaves nothing either, and a lower one would cost the later tokens their precision.
    fixed = (tl.maximum(each, -64.0) * 4294967296.0).to(tl.int64)
    return tl.cumsum(fixed, 0).to(tl.float32) * (1.0 / 4294967296.0)


@triton.jit
def fades(later: tl.tensor, earlier: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """F, from the G of its rows and of its columns."""
    return tl.where(visible, tl.exp(later - earlier), 0.0)
