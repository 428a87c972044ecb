"""The NVFP4 quantizer's kernels. They write packed codes, an operand for a GEMM, or dequantized BF16."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..format import TILE_ROWS, TILE_VALUES, Domain, PackedWeight, QuantizedTensor
from ..operands import Clamp
from ..reference.quantize import domain_amax
from . import launch
from .overlap import wait_for_inputs
from .rounding import (
    activation,
    block_codes,
    block_maxima,
    block_values,
    decoded,
    dequantized,
    load_amax,
    round_blocks,
    round_rows,
    swiglu,
)

_TILE_ROWS, _TILE_VALUES = tl.constexpr(TILE_ROWS), tl.constexpr(TILE_VALUES)


@triton.jit
def _interleave(first: tl.tensor, second: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Joins the blocks' halves into [ROWS, blocks, 16]. A thread loads 8 values at once, so it gets whole blocks."""
    BLOCKS: tl.constexpr = first.numel // (8 * ROWS)
    halves = tl.reshape(tl.join(first, second), (ROWS, BLOCKS, 8, 2))
    return tl.reshape(tl.permute(halves, (0, 1, 3, 2)), (ROWS, BLOCKS, 16))


@triton.jit
def _load_values(
    at: tl.tensor, live: tl.tensor, UP: tl.constexpr = None, ALPHA: tl.constexpr = None, LIMIT: tl.constexpr = None
) -> tl.tensor:
    """Loads values as BF16 and returns them in FP32. Given UP, the offset from gate to up, it returns their SwiGLU."""
    if UP is None:
        return tl.load(at, live, 0.0).to(tl.bfloat16).to(tl.float32)
    else:
        return swiglu(tl.load(at, live, 0.0), tl.load(at + UP, live, 0.0), ALPHA, LIMIT)


@triton.jit
def _load_rows(
    X: tl.tensor, count: int, K: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns this program's rows as FP32 [ROWS, WIDTH / 16, 16], and their indices.

    Rows past the end repeat the last row, so they need no mask.
    """
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1).to(tl.int64)
    UP: tl.constexpr = K if GATED else None
    at = X + rows[:, None] * (2 * K if GATED else K)
    if WHOLE_BLOCKS:
        half = tl.arange(0, WIDTH // 2)[None, :]
        k, live = half // 8 * 16 + half % 8, half < K // 2
        first = _load_values(at + k, live, UP, ALPHA, LIMIT)
        x = _interleave(first, _load_values(at + k + 8, live, UP, ALPHA, LIMIT), ROWS)
    else:
        k = tl.arange(0, WIDTH)[None, :]
        x = tl.reshape(_load_values(at + k, k < K, UP, ALPHA, LIMIT), (ROWS, WIDTH // 16, 16))
    return x, rows


@triton.jit(do_not_specialize=["count"])
def _pack(
    X: tl.tensor, AMAX: tl.tensor, CODES: tl.tensor, SCALES: tl.tensor, OUTER: tl.tensor, count: int, K: tl.constexpr,
    PADDED: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, FOUR_OVER_SIX: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    x, rows = _load_rows(X, count, K, GATED, ALPHA, LIMIT, True, ROWS, WIDTH)
    value, _, scales, outer = round_rows(x, AMAX, rows, FOUR_OVER_SIX)
    finite, block = (outer == outer)[:, None], tl.arange(0, WIDTH // 16)[None, :]
    at, live = rows[:, None] * (PADDED // 16) + block, block < PADDED // 16
    tl.store(CODES + at, tl.where(finite, block_codes(x, value), 0), live)
    tl.store(SCALES + at, tl.where(finite, scales, 0), live)
    tl.store(OUTER + rows, outer)


@triton.jit
def _pack_tiles(
    X: tl.tensor, AMAX: tl.tensor, CODES: tl.tensor, SCALES: tl.tensor, OUTER: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, FOUR_OVER_SIX: tl.constexpr, ROWS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Packs ROWS rows of a weight, TILES tiles at a time. Threads take the blocks in their storage order."""
    GROUPS: tl.constexpr = triton.cdiv(N, ROWS)
    ACROSS: tl.constexpr = triton.cdiv(K, _TILE_VALUES)
    STEPS: tl.constexpr = triton.cdiv(ACROSS, TILES)
    expert, first = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS * ROWS
    n, block = first + tl.arange(0, ROWS), tl.arange(0, TILES * ROWS * 4)
    tile, row = block // (4 * ROWS), block // 4 % ROWS
    k = tile * _TILE_VALUES + block % 4 * 16
    at = X + (expert * N + first) * K + (row * K + k)[:, None] + tl.arange(0, 8)[None, :]

    parts, largest = (), tl.zeros((TILES * ROWS, 4), tl.int32)
    for step in tl.static_range(STEPS):
        live = ((N % ROWS == 0) | (first + row < N)) & (k < K - step * TILES * _TILE_VALUES)
        x = _interleave(_load_values(at, live[:, None]), _load_values(at + 8, live[:, None]), TILES * ROWS)
        parts += (x,)  # type: ignore[assignment]
        largest = tl.maximum(largest, block_maxima(x))
        at += TILES * _TILE_VALUES
    if AMAX is None:
        amax = tl.max(tl.reshape(tl.max(largest, 1), (TILES, ROWS)), 0)
    else:
        amax = load_amax(AMAX, expert * N + tl.minimum(n, N - 1))
    amax = tl.reshape(tl.broadcast_to(amax[None, :], (TILES, ROWS)), (TILES * ROWS,))

    band = expert * triton.cdiv(N, _TILE_ROWS) + first // _TILE_ROWS
    to = (band * (ACROSS * _TILE_ROWS) + first % _TILE_ROWS) * 4 + (tile * (_TILE_ROWS * 4) + block % (4 * ROWS))
    for step in tl.static_range(STEPS):
        value, _, scales, outer = round_blocks(parts[step], amax, FOUR_OVER_SIX)
        finite, live = (outer == outer)[:, None], tile < ACROSS - step * TILES
        tl.store(CODES + to, tl.ravel(tl.where(finite, block_codes(parts[step], value), 0)), live)
        tl.store(SCALES + to, tl.ravel(tl.where(finite, scales, 0)), live)
        to += TILES * _TILE_ROWS * 4
    outer = tl.ravel(tl.broadcast_to(outer[:, None], largest.shape))
    tl.store(OUTER + expert * N + first + row, outer, (k == 0) & (first + row < N))


@triton.jit
def _unpack(
    WORDS: tl.tensor, SCALES: tl.tensor, OUTER: tl.tensor, Y: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantizes TILES tiles of ROWS rows of a weight. Threads take the 32-bit words in their storage order."""
    GROUPS: tl.constexpr = triton.cdiv(N, ROWS)
    ACROSS: tl.constexpr = triton.cdiv(K, _TILE_VALUES)
    PARTS: tl.constexpr = triton.cdiv(ACROSS, TILES)
    group, word = tl.program_id(0) // PARTS, tl.arange(0, TILES * ROWS * 8)[:, None]
    expert, first = (group // GROUPS).to(tl.int64), group % GROUPS * ROWS
    tile, n = tl.program_id(0) % PARTS * TILES + word // (8 * ROWS), first + word // 8 % ROWS
    k = tile * _TILE_VALUES + word % 8 * 8
    live = (n < N) & (k < K)
    start = (expert * triton.cdiv(N, _TILE_ROWS) + first // _TILE_ROWS) * (ACROSS * _TILE_ROWS) + first % _TILE_ROWS
    at = tile * (8 * _TILE_ROWS) + word % (8 * ROWS)
    words, scales = tl.load(WORDS + start * 8 + at, live, 0), tl.load(SCALES + start * 4 + at // 2, live, 0)
    values = decoded(words, scales, tl.load(OUTER + expert * N + n, live, 0.0))
    tl.store(Y + expert * (N * K) + (n * K + k + tl.arange(0, 8)[None, :]), values.to(tl.bfloat16), live)


@triton.jit
def in_k_order(x: tl.tensor) -> tl.tensor:
    """Permutes [rows, K] into `packed_gemm`'s K order: [block, word, half, pair] becomes [word, pair, block, half]."""
    groups = tl.reshape(x, (x.shape[0], x.shape[1] // 64, 4, 2, 2, 4))
    return tl.reshape(tl.permute(groups, (0, 1, 3, 5, 2, 4)), x.shape)


@triton.jit
def store_operand(
    x: tl.tensor, AMAX: tl.tensor, rows: tl.tensor, Y: tl.tensor, OUTER: tl.tensor, K: tl.constexpr,
    QUANTIZE: tl.constexpr, FOUR_OVER_SIX: tl.constexpr,
) -> None:  # fmt: skip
    """Writes FP32 x [rows, blocks, 16] to Y and OUTER, in the format that `operand` describes."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1] * 16
    PADDED: tl.constexpr = triton.cdiv(K, _TILE_VALUES) * _TILE_VALUES
    outer = tl.full((ROWS,), 1.0, tl.float32)
    if QUANTIZE:
        value, scale, _, outer = round_rows(x, AMAX, rows, FOUR_OVER_SIX)
        x = block_values(x, value, scale)
    y = in_k_order(tl.reshape(x.to(tl.bfloat16), (ROWS, WIDTH)))
    k = tl.arange(0, WIDTH)[None, :]
    tl.store(Y + rows[:, None] * PADDED + k, y, k < PADDED)
    tl.store(OUTER + rows, outer)


@triton.jit(do_not_specialize=["count"])
def _operand(
    X: tl.tensor, AMAX: tl.tensor, Y: tl.tensor, OUTER: tl.tensor, count: int, K: tl.constexpr, GATED: tl.constexpr,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr, QUANTIZE: tl.constexpr, FOUR_OVER_SIX: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    x, rows = _load_rows(X, count, K, GATED, ALPHA, LIMIT, QUANTIZE and FOUR_OVER_SIX, ROWS, WIDTH)
    store_operand(x, AMAX, rows, Y, OUTER, K, QUANTIZE, FOUR_OVER_SIX)


@triton.jit(do_not_specialize=["count"])
def _rounded(
    X: tl.tensor, AMAX: tl.tensor, Y: tl.tensor, count: int, K: tl.constexpr, GATED: tl.constexpr,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr, QUANTIZE: tl.constexpr, FOUR_OVER_SIX: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    x, rows = _load_rows(X, count, K, GATED, ALPHA, LIMIT, QUANTIZE and FOUR_OVER_SIX, ROWS, WIDTH)
    if QUANTIZE:
        x = dequantized(x, AMAX, rows, FOUR_OVER_SIX)
    k = tl.arange(0, WIDTH)[None, :]
    tl.store(Y + rows[:, None] * K + k, tl.reshape(x, (ROWS, WIDTH)).to(tl.bfloat16), k < K)


def _amax(x: Tensor, domain: Domain) -> Tensor | None:
    return None if domain == "row" else domain_amax(x, domain)


def _fill(
    result: QuantizedTensor,
    x: Tensor,
    domain: Domain,
    four_over_six: bool,
    gated: bool = False,
    clamp: Clamp | None = None,
) -> None:
    count, k, padded = result.outer_scale.numel(), x.shape[-1] // (2 if gated else 1), 2 * result.codes.shape[-1]
    codes, scales = result.codes.view(torch.int64), result.block_scales.view(torch.uint8)
    grid, settings = launch.rows(count, k)
    amax, swiglu = _amax(x, domain), (gated, *activation(clamp))
    _pack[grid](x, amax, codes, scales, result.outer_scale, count, k, padded, *swiglu, four_over_six, **settings)


def quantize(x: Tensor, domain: Domain, four_over_six: bool) -> QuantizedTensor:
    """Quantizes x [..., K] to NVFP4. See `reference.quantize.quantize`."""
    _fill(result := QuantizedTensor.empty(x.shape, x.device), x, domain, four_over_six)
    return result


def pack(weight: Tensor, domain: Domain, four_over_six: bool) -> PackedWeight:
    """Quantizes expert weights [E, N, K] into the tiled layout. See `reference.quantize.pack`."""
    experts, n, k = weight.shape
    result, settings = PackedWeight.empty(weight.shape, weight.device), launch.pack(k)
    _pack_tiles[(experts * triton.cdiv(n, settings["ROWS"]),)](
        weight, _amax(weight, domain), result.codes.view(torch.int64), *result[1:], n, k, four_over_six, **settings
    )
    return result


def unpack(weight: PackedWeight, k: int) -> Tensor:
    """Dequantizes to BF16 [E, N, k]. It equals `rounded` of the original weight, but reads a quarter of the bytes."""
    (experts, n), settings = weight.outer_scale.shape, launch.unpack()
    y = weight.codes.new_empty(experts, n, k, dtype=torch.bfloat16)
    grid = (experts * triton.cdiv(n, settings["ROWS"]) * triton.cdiv(k, settings["TILES"] * TILE_VALUES),)
    _unpack[grid](weight.codes.view(torch.int32), *weight[1:], y, n, k, **settings)
    return y


def empty_operand(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Allocates the results of `operand` for len(x) rows of k values."""
    return x.new_empty(len(x), triton.cdiv(k, TILE_VALUES) * TILE_VALUES), x.new_empty(len(x), dtype=torch.float32)


def operand(
    x: Tensor,
    *,
    gated: bool,
    quantize: bool,
    four_over_six: bool,
    amax: Tensor | None = None,
    clamp: Clamp | None = None,
) -> tuple[Tensor, Tensor]:
    """Prepares BF16 x [rows, K] for `packed_gemm`. With `gated`, x is [rows, 2K] and SwiGLU is applied first.

    Returns BF16 values in K order, padded to a multiple of TILE_VALUES, and FP32 outer scales [rows]. With `quantize`,
    each value is a code times its block scale, and the outer scales come from `amax` [rows] or else from each row's own
    amax. Without it, the values are unchanged and the outer scales are 1.
    """
    count, k = len(x), x.shape[1] // (2 if gated else 1)
    y, outer = empty_operand(x, k)
    grid, settings = launch.rows(count, k)
    settings |= launch.overlap(x.device)
    _operand[grid](x, amax, y, outer, count, k, gated, *activation(clamp), quantize, four_over_six, **settings)
    return y, outer


def native_operand(x: Tensor, *, gated: bool, four_over_six: bool, clamp: Clamp | None = None) -> QuantizedTensor:
    """Quantizes BF16 x [rows, K] by row for `native_gemm`, and pads it with zeros to a multiple of TILE_VALUES.

    With `gated`, x is [rows, 2K] and SwiGLU is applied first.
    """
    padded = triton.cdiv(x.shape[1] // (2 if gated else 1), TILE_VALUES) * TILE_VALUES
    _fill(result := QuantizedTensor.empty((len(x), padded), x.device), x, "row", four_over_six, gated, clamp)
    return result


def rounded(
    x: Tensor, domain: Domain | None, *, gated: bool = False, four_over_six: bool = False, clamp: Clamp | None = None
) -> Tensor:
    """Quantizes x [..., K] and dequantizes it to BF16. If `domain` is None, it skips the quantization.

    With `gated`, x is [..., 2K] and SwiGLU is applied first.
    """
    if domain is None and not gated:
        return x
    k = x.shape[-1] // (2 if gated else 1)
    y = x.new_empty(*x.shape[:-1], k)
    grid, settings = launch.rows(y.numel() // k, k)
    amax = _amax(x, domain or "row")
    settings |= launch.overlap(x.device)
    _rounded[grid](
        x, amax, y, y.numel() // k, k, gated, *activation(clamp), domain is not None, four_over_six, **settings
    )
    return y
