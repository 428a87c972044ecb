"""The experts' GEMMs in the backward pass.

An operand whose rows are gathered by token needs plain loads. On Hopper the other operand is loaded with TMA, which
leaves the threads free for the gather. Programs are not persistent, because FSDP's collectives occupy some SMs at the
same time.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from . import launch
from .gemm import columns, grouped_gemm
from .routing import Routes


@triton.jit
def _input_tile(
    G: tl.tensor, TOKENS: tl.tensor, W: tl.tensor, DX: tl.tensor, expert: tl.tensor, first: tl.tensor, end: tl.tensor,
    column: tl.tensor, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    rows, k, n = first + tl.arange(0, BM), tl.arange(0, BK), column + tl.arange(0, BN)
    if TOKENS is not None:
        g_at = G + tl.load(TOKENS + rows, rows < end, 0).to(tl.int64)[:, None] * K + k[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(0, K, BK):
        if TOKENS is None:
            g = G.load([first, step])
        else:
            g = tl.load(g_at + step, (rows < end)[:, None] & ((K % BK == 0) | (k < K - step))[None, :], 0.0)
        acc = tl.dot(g, tl.reshape(W.load([expert, step, column]), (BK, BN)), acc)
    at = DX + rows.to(tl.int64)[:, None] * N + n[None, :]
    tl.store(at, acc.to(tl.bfloat16), (rows < end)[:, None] & (n < N)[None, :])


@triton.jit
def _input_gradient(
    G: tl.tensor, G_BY_HALVES: tl.tensor, TOKENS: tl.tensor, TILES: tl.tensor, W: tl.tensor, DX: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    tile = TILES + 3 * (tl.program_id(0) // COLUMN_TILES)
    expert, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if first >= end:
        return
    column = tl.program_id(0) % COLUMN_TILES * BN
    if end - first <= BM // 2:
        _input_tile(G_BY_HALVES, TOKENS, W, DX, expert, first, end, column, N, K, BM // 2, BN, BK)
    else:
        _input_tile(G, TOKENS, W, DX, expert, first, end, column, N, K, BM, BN, BK)


def input_gradient(grad: Tensor, routes: Routes, weight: Tensor, *, by_token: bool) -> Tensor:
    """Multiplies each row's gradient by its expert's weight, BF16 [E, K, N], and returns BF16 [rows, N].

    `grad` is BF16 [rows, K]. With `by_token` it is [tokens, K], and each row reads its token's gradient.
    """
    (_, k, n), (bm, bn, bk) = weight.shape, (routes.settings[name] for name in ("BM", "BN", "BK"))
    # A parameter that is a view of a flat buffer may lack the alignment that TMA needs.
    if bm < 128 or not launch.uses_tma(grad.device) or weight.data_ptr() % 16:
        return grouped_gemm(grad, routes, weight.mT, by_token=by_token)
    result, tokens = grad.new_empty(len(routes.tokens), n), routes.tokens if by_token else None
    grads = (grad if by_token else TensorDescriptor.from_tensor(grad, [rows, bk]) for rows in (bm, bm // 2))
    _input_gradient[(len(routes.tiles) * triton.cdiv(n, bn),)](
        *grads, tokens, routes.tiles, TensorDescriptor.from_tensor(weight, [1, bk, bn]), result, n, k, **routes.settings
    )
    return result


@triton.jit
def _weight_gradient(
    A: tl.tensor, B: tl.tensor, TOKENS: tl.tensor, OFFSETS: tl.tensor, DW: tl.tensor, M: tl.constexpr, N: tl.constexpr,
    TRANSPOSE: tl.constexpr, TMA: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2)
    start, end = tl.load(OFFSETS + expert), tl.load(OFFSETS + expert + 1)
    m, n, k = tl.program_id(1) * BM, tl.program_id(0) * BN, tl.arange(0, BK)
    # An expert without rows runs one iteration on zeros, so the compiler needs no branch that skips the loop.
    stop = tl.maximum(end - start, 1)
    tl.assume(stop > 0)
    acc = tl.zeros((BM, BN), tl.float32)
    for first in range(0, stop, BK):
        rows = start + first + k
        tokens, live = tl.load(TOKENS + rows, rows < end, 0), (rows < end)[:, None]
        a = tl.load(A + tokens.to(tl.int64)[:, None] * M + columns(m, M, BM)[None, :], live, 0.0)
        if TMA:
            b = load_ragged(B, start, end - start, [first, n])
        else:
            b = tl.load(B + rows.to(tl.int64)[:, None] * N + columns(n, N, BN)[None, :], live, 0.0)
        acc = tl.dot(a.T, b, acc)
    result = acc.to(tl.bfloat16)
    if not TMA:
        i, j = (m + tl.arange(0, BM))[:, None], (n + tl.arange(0, BN))[None, :]
        at = DW + expert.to(tl.int64) * (M * N) + (j * M + i if TRANSPOSE else i * N + j)
        tl.store(at, result, (i < M) & (j < N))
    elif TRANSPOSE:
        DW.store([expert, n, m], tl.reshape(result.T, (1, BN, BM)))
    else:
        DW.store([expert, m, n], tl.reshape(result, (1, BM, BN)))


@triton.jit
def _bias_gradient(
    G: tl.tensor, OFFSETS: tl.tensor, DB: tl.tensor, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
) -> None:
    expert, n = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN)
    total, end = tl.zeros((BM, BN), tl.float32), tl.load(OFFSETS + expert + 1)
    for first in range(tl.load(OFFSETS + expert), end, BM):
        rows = (first + tl.arange(0, BM)).to(tl.int64)[:, None]
        total += tl.load(G + rows * N + n[None, :], (rows < end) & (n < N)[None, :], 0.0).to(tl.float32)
    tl.store(DB + expert * N + n, tl.sum(total, 0).to(tl.bfloat16), n < N)


def bias_gradient(by_row: Tensor, routes: Routes) -> Tensor:
    """Sums each expert's rows of BF16 [rows, N] in FP32, and returns BF16 [E, N]."""
    result = by_row.new_empty(len(routes.offsets) - 1, n := by_row.shape[1])
    _bias_gradient[(triton.cdiv(n, 64), len(result))](by_row, routes.offsets, result, n, 128, 64)
    return result


def weight_gradient(by_token: Tensor, by_row: Tensor, routes: Routes, *, transpose: bool) -> Tensor:
    """Computes by_token.T @ by_row for each expert, pairing each of its rows with that row's token.

    The inputs are BF16 [tokens, M] and [rows, N]. The result is BF16 [E, M, N], or [E, N, M] with `transpose`. An
    expert without rows gets zeros.
    """
    experts, m, n = len(routes.offsets) - 1, by_token.shape[1], by_row.shape[1]
    result = by_row.new_empty(experts, *((n, m) if transpose else (m, n)))
    settings, tma = launch.weight_gradient(by_row.device), launch.uses_tma(by_row.device)
    bm, bn, bk = (settings[name] for name in ("BM", "BN", "BK"))
    rows = create_ragged_descriptor(by_row, [bk, bn]) if tma else by_row
    target = TensorDescriptor.from_tensor(result, [1, bn, bm] if transpose else [1, bm, bn]) if tma else result
    grid = (triton.cdiv(n, bn), triton.cdiv(m, bm), experts)
    _weight_gradient[grid](by_token, rows, routes.tokens, routes.offsets, target, m, n, transpose, tma, **settings)
    return result
