"""Row quantizers with three outputs: packed bytes, a GEMM operand, or dequantized BF16."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..format import TILE_ROWS, TILE_VALUES, Domain, PackedWeight, QuantizedTensor
from ..reference.quantize import domain_amax
from . import launch
from .overlap import wait_for_inputs
from .rounding import encode, swiglu

_TILE_ROWS, _TILE_VALUES = tl.constexpr(TILE_ROWS), tl.constexpr(TILE_VALUES)


@triton.jit
def _load_rows(
    X: tl.tensor, count: int, K: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows as FP32 [ROWS, WIDTH / 16, 16]. Past the end it repeats the last row, which needs no mask."""
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1).to(tl.int64)
    k = tl.arange(0, WIDTH)[None, :]
    if GATED:
        at = X + rows[:, None] * (2 * K) + k
        x = swiglu(tl.load(at, k < K, 0.0), tl.load(at + K, k < K, 0.0))
    else:
        x = tl.load(X + rows[:, None] * K + k, k < K, 0.0).to(tl.bfloat16).to(tl.float32)
    return tl.reshape(x, (ROWS, WIDTH // 16, 16)), rows


@triton.jit
def _offsets(rows: tl.tensor, columns: tl.tensor, N: tl.constexpr, K: tl.constexpr, VALUES: tl.constexpr) -> tl.tensor:
    """Where items of VALUES values each go: row-major, or given N rows per expert, in `PackedWeight`'s tiles."""
    if N is None:
        return rows[:, None] * (K // VALUES) + columns
    else:
        ACROSS: tl.constexpr = _TILE_VALUES // VALUES
        expert, n = rows.to(tl.int32) // N, rows.to(tl.int32) % N
        band = expert.to(tl.int64) * triton.cdiv(N, _TILE_ROWS) + n // _TILE_ROWS
        first = (band * (triton.cdiv(K, _TILE_VALUES) * _TILE_ROWS) + n % _TILE_ROWS) * ACROSS
        return first[:, None] + (columns // ACROSS * (_TILE_ROWS * ACROSS) + columns % ACROSS)


@triton.jit(do_not_specialize=["count"])
def _pack(
    X: tl.tensor, AMAX: tl.tensor, WORDS: tl.tensor, SCALES: tl.tensor, OUTER: tl.tensor, count: int,
    N: tl.constexpr, K: tl.constexpr, PADDED: tl.constexpr, GATED: tl.constexpr, FOUR_OVER_SIX: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    x, rows = _load_rows(X, count, K, GATED, ROWS, WIDTH)
    _, codes, scales, outer = encode(x, AMAX, rows, FOUR_OVER_SIX)
    words = tl.sum(tl.reshape(codes, (ROWS, WIDTH // 8, 8)) << (4 * tl.arange(0, 8))[None, None, :], 2)
    finite = (outer == outer)[:, None]
    word, block = tl.arange(0, WIDTH // 8)[None, :], tl.arange(0, WIDTH // 16)[None, :]
    tl.store(WORDS + _offsets(rows, word, N, PADDED, 8), tl.where(finite, words, 0), word < PADDED // 8)
    tl.store(SCALES + _offsets(rows, block, N, PADDED, 16), tl.where(finite, scales, 0), block < PADDED // 16)
    tl.store(OUTER + rows, outer)


@triton.jit
def store_operand(
    x: tl.tensor, AMAX: tl.tensor, rows: tl.tensor, Y: tl.tensor, OUTER: tl.tensor, K: tl.constexpr,
    QUANTIZE: tl.constexpr, FOUR_OVER_SIX: tl.constexpr,
) -> None:  # fmt: skip
    """Writes rows of FP32 [rows, blocks, 16] as `packed_gemm` reads them."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1] * 16
    PADDED: tl.constexpr = triton.cdiv(K, _TILE_VALUES) * _TILE_VALUES
    outer = tl.full((ROWS,), 1.0, tl.float32)
    if QUANTIZE:
        x, _, _, outer = encode(x, AMAX, rows, FOUR_OVER_SIX)
    # Into the K order of `packed_gemm`: [block, word, half, pair] becomes [word, pair, block, half].
    groups = tl.reshape(x.to(tl.bfloat16), (ROWS, WIDTH // 64, 4, 2, 2, 4))
    y = tl.reshape(tl.permute(groups, (0, 1, 3, 5, 2, 4)), (ROWS, WIDTH))
    k = tl.arange(0, WIDTH)[None, :]
    tl.store(Y + rows[:, None] * PADDED + k, y, k < PADDED)
    tl.store(OUTER + rows, outer)


@triton.jit(do_not_specialize=["count"])
def _operand(
    X: tl.tensor, AMAX: tl.tensor, Y: tl.tensor, OUTER: tl.tensor, count: int, K: tl.constexpr, GATED: tl.constexpr,
    QUANTIZE: tl.constexpr, FOUR_OVER_SIX: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    x, rows = _load_rows(X, count, K, GATED, ROWS, WIDTH)
    store_operand(x, AMAX, rows, Y, OUTER, K, QUANTIZE, FOUR_OVER_SIX)


@triton.jit(do_not_specialize=["count"])
def _rounded(
    X: tl.tensor, AMAX: tl.tensor, Y: tl.tensor, count: int, K: tl.constexpr, GATED: tl.constexpr,
    QUANTIZE: tl.constexpr, FOUR_OVER_SIX: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    x, rows = _load_rows(X, count, K, GATED, ROWS, WIDTH)
    if QUANTIZE:
        x, _, _, outer = encode(x, AMAX, rows, FOUR_OVER_SIX)
        x *= outer[:, None, None]
    k = tl.arange(0, WIDTH)[None, :]
    tl.store(Y + rows[:, None] * K + k, tl.reshape(x, (ROWS, WIDTH)).to(tl.bfloat16), k < K)


def _amax(x: Tensor, domain: Domain) -> Tensor | None:
    return None if domain == "row" else domain_amax(x, domain)


def _fill(
    result: QuantizedTensor | PackedWeight, x: Tensor, domain: Domain, four_over_six: bool, gated: bool = False
) -> None:
    count, k = result.outer_scale.numel(), x.shape[-1] // (2 if gated else 1)
    n, padded = (x.shape[1], k) if isinstance(result, PackedWeight) else (None, 2 * result.codes.shape[-1])
    words, scales = result.codes.view(torch.int32), result.block_scales.view(torch.uint8)
    grid, settings = launch.rows(count, k)
    amax = _amax(x, domain)
    _pack[grid](x, amax, words, scales, result.outer_scale, count, n, k, padded, gated, four_over_six, **settings)


def quantize(x: Tensor, domain: Domain, four_over_six: bool) -> QuantizedTensor:
    _fill(result := QuantizedTensor.empty(x.shape, x.device), x, domain, four_over_six)
    return result


def pack(weight: Tensor, domain: Domain, four_over_six: bool) -> PackedWeight:
    _fill(result := PackedWeight.empty(weight.shape, weight.device), weight, domain, four_over_six)
    return result


def empty_operand(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Room for `store_operand`: k values for each row of x, padded to the weights' tiles, and the outer scales."""
    return x.new_empty(len(x), triton.cdiv(k, TILE_VALUES) * TILE_VALUES), x.new_empty(len(x), dtype=torch.float32)


def operand(
    x: Tensor, *, gated: bool, quantize: bool, four_over_six: bool, amax: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Rows of x, or of SwiGLU of x, as `packed_gemm` reads them, and their outer scales, by default from their amax."""
    count, k = len(x), x.shape[1] // (2 if gated else 1)
    y, outer = empty_operand(x, k)
    grid, settings = launch.rows(count, k)
    settings |= launch.overlap(x.device)
    _operand[grid](x, amax, y, outer, count, k, gated, quantize, four_over_six, **settings)
    return y, outer


def native_operand(x: Tensor, *, gated: bool, four_over_six: bool) -> QuantizedTensor:
    """Rows of x, or of SwiGLU of x, as `native_gemm` reads them: padded with zeros to the weights' tiles."""
    padded = triton.cdiv(x.shape[1] // (2 if gated else 1), TILE_VALUES) * TILE_VALUES
    _fill(result := QuantizedTensor.empty((len(x), padded), x.device), x, "row", four_over_six, gated)
    return result


def rounded(x: Tensor, domain: Domain | None, *, gated: bool = False, four_over_six: bool = False) -> Tensor:
    """x, or SwiGLU of x, quantized and dequantized to BF16. Without a domain it is not quantized."""
    if domain is None and not gated:
        return x
    k = x.shape[-1] // (2 if gated else 1)
    y = x.new_empty(*x.shape[:-1], k)
    grid, settings = launch.rows(y.numel() // k, k)
    amax = _amax(x, domain or "row")
    settings |= launch.overlap(x.device)
    _rounded[grid](x, amax, y, y.numel() // k, k, gated, domain is not None, four_over_six, **settings)
    return y
