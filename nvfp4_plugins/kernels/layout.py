"""Converts gpt-oss's weight layout as `reference.layout` does. Tiles keep reads and writes to whole cache lines."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS, _TILE_COLUMNS = 64, 128


@triton.jit
def _transpose(
    STORED: tl.tensor, UPRIGHT: tl.tensor, K: tl.constexpr, N: tl.constexpr, INTERLEAVED: tl.constexpr,
    BACK: tl.constexpr, BK: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(2).to(tl.int64) * (K * N)
    k, n = (tl.program_id(1) * BK + tl.arange(0, BK))[:, None], (tl.program_id(0) * BN + tl.arange(0, BN))[None, :]
    row = n // 2 + n % 2 * (N // 2) if INTERLEAVED else n
    stored, upright, live = STORED + first + (k * N + n), UPRIGHT + first + (row * K + k), (k < K) & (n < N)
    if BACK:
        tl.store(stored, tl.load(upright, live), live)
    else:
        tl.store(upright, tl.load(stored, live).to(tl.bfloat16), live)


def _launch(stored: Tensor, upright: Tensor, interleaved: bool, back: bool) -> None:
    experts, k, n = stored.shape
    grid = (triton.cdiv(n, _TILE_COLUMNS), triton.cdiv(k, _TILE_ROWS), experts)
    _transpose[grid](stored, upright, k, n, interleaved, back, _TILE_ROWS, _TILE_COLUMNS)


def transposed(weight: Tensor, interleaved: bool) -> Tensor:
    """Returns BF16 [E, N, K] from a weight of [E, K, N]. See `reference.layout.transposed`."""
    _launch(weight, result := weight.new_empty(weight.mT.shape, dtype=torch.bfloat16), interleaved, False)
    return result


def restored(weight: Tensor, interleaved: bool) -> Tensor:
    """Undoes `transposed`. See `reference.layout.restored`."""
    _launch(result := weight.new_empty(weight.mT.shape), weight, interleaved, True)
    return result
