"""Computes the checksum that `reference.checksum` defines, in one pass over the memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import checksum as reference

_STRIDE = tl.constexpr(reference.STRIDE)
_FIRST_FACTOR = tl.constexpr(reference.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(reference.SECOND_FACTOR)
_ROWS = 16


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 33) & 0x7FFFFFFF)) * _FIRST_FACTOR
    x = (x ^ ((x >> 33) & 0x7FFFFFFF)) * _SECOND_FACTOR
    return x ^ ((x >> 33) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["count"])
def _checksum(words: tl.tensor, totals: tl.tensor, count: tl.int64, ROWS: tl.constexpr, ROW: tl.constexpr) -> None:
    first = tl.program_id(0).to(tl.int64) * ROWS
    rows, columns = first + tl.arange(0, ROWS), tl.arange(0, ROW)
    offsets = rows[:, None] * ROW + columns[None, :]
    # A mask on a length that is unknown at compile time prevents vectorized loads, so only the last program uses one.
    if (first + ROWS) * ROW <= count:
        values = tl.load(words + offsets)
    else:
        values = tl.load(words + offsets, mask=offsets < count, other=0)
    keys = _mix((columns.to(tl.int64) + 1) * _STRIDE) | 1
    mixed = _mix(tl.sum(values.to(tl.int64) * keys[None, :], 1) + (rows + 1) * _STRIDE)
    tl.store(totals + tl.program_id(0), tl.sum(tl.where(rows * ROW < count, mixed, 0), 0))


def checksum(words: Tensor) -> Tensor:
    """Returns the int64 checksum of int32 words. See `reference.checksum.checksum`."""
    programs = triton.cdiv(len(words), _ROWS * reference.ROW)
    totals = words.new_empty(programs, dtype=torch.int64)
    if programs:
        _checksum[(programs,)](words, totals, len(words), _ROWS, reference.ROW, num_warps=8)
    return totals.sum()
