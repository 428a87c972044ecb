"""Dense and grouped BF16 GEMMs.

Every output is summed along K in ascending order, in one accumulator, so its bits do not depend on the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launch
from .overlap import prefetch, wait_for_inputs
from .routing import Routes, read_tile
from .sizes import ceil_div


@triton.jit
def columns(first: tl.tensor, N: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """Returns BN indices starting at `first`. They wrap around at N, so that loads need no mask."""
    return first + tl.arange(0, BN) if N % BN == 0 else (first + tl.arange(0, BN)) % N


@triton.jit
def product(
    x_at: tl.tensor, x_live: tl.tensor, w_at: tl.tensor, K: tl.constexpr, W_STEP: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """Computes an FP32 tile [BM, BN] of x @ w.T, from pointers to BM rows of x and BN rows of w.

    W_STEP is w's stride along K. Rows of x that are out of bounds are masked rather than clamped, because many threads
    that read one repeated row would wait for each other.
    """
    k, x_live = tl.arange(0, BK), x_live[:, None]
    x_at, w_at = x_at[:, None] + k[None, :], w_at[None, :] + k[:, None] * W_STEP
    acc = tl.zeros((x_at.shape[0], w_at.shape[1]), tl.float32)
    for first in range(0, K, BK):
        if K % BK == 0:
            acc = tl.dot(tl.load(x_at, x_live, 0.0), tl.load(w_at), acc)
        else:
            live = k < K - first
            acc = tl.dot(tl.load(x_at, x_live & live[None, :], 0.0), tl.load(w_at, live[:, None], 0.0), acc)
        x_at += BK
        w_at += BK * W_STEP
    return acc


@triton.jit(do_not_specialize=["count"])
def _linear(
    X: tl.tensor, W: tl.tensor, BIAS: tl.tensor, Y: tl.tensor, count: int, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs cover 16 row tiles before the next column tile, so that both operands stay in L2.
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    tile = tl.program_id(0)
    i, j = tl.swizzle2d(tile // COLUMN_TILES, tile % COLUMN_TILES, tl.cdiv(count, BM), COLUMN_TILES, 16)
    if PREFETCH:
        prefetch(W + j.to(tl.int64) * (BN * K), tl.where(i == 0, tl.minimum(BN, N - j * BN) * (2 * K), 0))
    wait_for_inputs(OVERLAP)
    rows, n = (i * BM + tl.arange(0, BM)).to(tl.int64), j * BN + tl.arange(0, BN)
    w_rows = columns(j * BN, N, BN).to(tl.int64)
    acc = product(X + rows * K, rows < count, W + w_rows * K, K, 1, BK)
    if BIAS is not None:
        acc += tl.load(BIAS + w_rows).to(tl.float32)[None, :]
    live = (rows < count)[:, None] & (n < N)[None, :]
    tl.store(Y + rows[:, None] * N + n[None, :], acc.to(Y.dtype.element_ty), live)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Computes x @ weight.T + bias for x [tokens, K] and weight [N, K]. See `reference.strict.linear`."""
    count, (n, k) = len(x), weight.shape
    y = x.new_empty(count, n, dtype=dtype)
    settings = launch.linear(count, n, k, x.device)
    grid = (ceil_div(count, settings["BM"]) * ceil_div(n, settings["BN"]),)
    _linear[grid](x, weight, bias, y, count, n, k, **settings, **launch.overlap(x.device))
    return y


@triton.jit
def _grouped_gemm(
    X: tl.tensor, SOURCES: tl.tensor, TILES: tl.tensor, W: tl.tensor, BIAS: tl.tensor, Y: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, N_STEP: tl.constexpr, K_STEP: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    expert, first, end = read_tile(TILES, tl.program_id(0) // COLUMN_TILES)
    if first >= end:
        return
    rows = first + tl.arange(0, BM)
    sources = rows if SOURCES is None else tl.load(SOURCES + rows, rows < end, 0)
    column = tl.program_id(0) % COLUMN_TILES * BN
    w_at = W + expert * (N * K) + columns(column, N, BN) * N_STEP
    acc = product(X + sources.to(tl.int64) * K, rows < end, w_at, K, K_STEP, BK)
    n = column + tl.arange(0, BN)
    if BIAS is not None:
        acc += tl.load(BIAS + expert * N + n, n < N, 0.0).to(tl.float32)[None, :]
    live = (rows < end)[:, None] & (n < N)[None, :]
    tl.store(Y + rows.to(tl.int64)[:, None] * N + n[None, :], acc.to(tl.bfloat16), live)


def grouped_gemm(
    x: Tensor, routes: Routes, weight: Tensor, *, by_token: bool = False, bias: Tensor | None = None
) -> Tensor:
    """Computes x @ weight.T + bias for each row with its expert's weight and bias, and returns BF16 [rows, N].

    `x` is BF16 [rows, K]. With `by_token` it is [tokens, K], and each row reads its token. `weight` is BF16 [E, N, K],
    either contiguous or the transpose (`.mT`) of a contiguous tensor. `bias` is [E, N].
    """
    _, n, k = weight.shape
    y, sources = x.new_empty(len(routes.tokens), n), routes.tokens if by_token else None
    grid = (len(routes.tiles) * ceil_div(n, routes.settings["BN"]),)
    settings = routes.settings | launch.overlap(x.device)
    _grouped_gemm[grid](x, sources, routes.tiles, weight, bias, y, n, k, *weight.stride()[1:], **settings)
    return y
