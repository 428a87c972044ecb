"""The grouped GEMM on Blackwell's FP4 tensor cores, which take codes and block scales as they are stored.

It shares its weight layout, routes and epilogue with `packed_gemm`. The activations are the quantizer's codes and
scales, without any decoding.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..format import PackedWeight, QuantizedTensor
from .packed_gemm import in_tiles, store_scaled
from .routing import Routes, read_tile


@triton.jit
def _dot(w: tl.tensor, w_scales: tl.tensor, x: tl.tensor, x_scales: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Computes acc + w @ x.T from codes [rows, K/2] and scale bits [rows, K/16]. Only this step needs Blackwell."""
    w_scales, x_scales = w_scales.to(tl.float8e4nv, bitcast=True), x_scales.to(tl.float8e4nv, bitcast=True)
    return tl.dot_scaled(w, w_scales, "e2m1", x.T, x_scales, "e2m1", acc)


@triton.jit
def _native_gemm(
    X_CODES: tl.tensor, X_SCALES: tl.tensor, X_OUTER: tl.tensor, SOURCES: tl.tensor, TILES: tl.tensor,
    CODES: tl.tensor, SCALES: tl.tensor, W_OUTER: tl.tensor, BIAS: tl.tensor, Y: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one output tile. K includes the padding, and BN is the number of rows in a tile of the weight."""
    BANDS: tl.constexpr = (N + BN - 1) // BN
    band = tl.program_id(0) % BANDS
    expert, first, end = read_tile(TILES, tl.program_id(0) // BANDS)
    if first >= end:
        return
    rows = first + tl.arange(0, BM)
    # Rows past the end repeat the last row, so that no load needs a mask.
    sources = tl.minimum(rows, end - 1)
    if SOURCES is not None:
        sources = tl.load(SOURCES + sources)

    x_at = X_CODES + sources.to(tl.int64)[:, None] * (K // 2) + tl.arange(0, BK // 2)[None, :]
    x_scales_at = X_SCALES + sources.to(tl.int64)[:, None] * (K // 16) + tl.arange(0, BK // 16)[None, :]
    w_at = CODES + (expert * BANDS + band) * (BN * K // 2) + in_tiles(BN, BK // 2, 32)
    w_scales_at = SCALES + (expert * BANDS + band) * (BN * K // 16) + in_tiles(BN, BK // 16, 4)
    acc = tl.zeros((BN, BM), tl.float32)
    for step in range(K // BK):
        w, w_scales = tl.load(w_at + step * (BN * BK // 2)), tl.load(w_scales_at + step * (BN * BK // 16))
        x, x_scales = tl.load(x_at + step * (BK // 2)), tl.load(x_scales_at + step * (BK // 16))
        acc = _dot(w, w_scales, x, x_scales, acc)
    store_scaled(Y, acc, tl.load(X_OUTER + sources), W_OUTER, BIAS, expert, band, rows, end, N)


def native_gemm(
    x: QuantizedTensor, routes: Routes, weight: PackedWeight, *, by_token: bool, bias: Tensor | None = None
) -> Tensor:
    """Computes x @ weight.T + bias for each row with its expert's weight and bias, and returns BF16 [rows, N].

    `x` comes from `quantize.native_operand` and is [rows, K]. With `by_token` it is [tokens, K], and each row reads its
    token. `weight` is [E, N, K], and `bias` is [E, N].
    """
    n, k = weight.outer_scale.shape[1], 2 * x.codes.shape[1]
    y, sources = x.codes.new_empty(len(routes.tokens), n, dtype=torch.bfloat16), routes.tokens if by_token else None
    settings = {**routes.settings, "BK": math.gcd(k, routes.settings["BK"])}
    _native_gemm[(len(routes.tiles) * weight.codes.shape[1],)](
        x.codes, x.block_scales.view(torch.uint8), x.outer_scale, sources, routes.tiles, *weight, bias, y, n, k,
        **settings,
    )  # fmt: skip
    return y
