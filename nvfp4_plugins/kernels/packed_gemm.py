"""The grouped GEMM on packed weights, for learner and sampler alike.

A code times its block scale is exact in BF16, so the 16-bit tensor cores multiply the true operands.
The weights are the left operand, which Hopper takes from registers: they are decoded there and never stored.

K order. Four threads share a weight row, and each decodes one whole block of every 64 values, as two 32-bit
words. Nibbles `pair` and `pair + 4` of a word fill one register. So the tensor core meets

    element 16 * block + 8 * word + 4 * half + pair    at position    32 * word + 8 * pair + 2 * block + half

and `quantize.operand` writes the activations in that order. It is the same for every tile shape.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..format import QuantizedTensor
from . import launch
from .routing import find_tile, most_tiles


@triton.jit
def _multiply_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiplies two BF16 values at once in each 32-bit word."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }",
        "=r,r,r", [a, b], tl.int32, is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def _decode_pair(nibbles: tl.tensor, SHIFT: tl.constexpr, scales: tl.tensor) -> tl.tensor:
    # The multiplication copies a nibble to bits 6-9 and 12-15. Keeping its magnitude from the first copy
    # and its sign from the second leaves a BF16 of 2^-126 times its value.
    spread = (nibbles & (0x000F000F << SHIFT)) * (0x1040 >> SHIFT)
    pair = _multiply_pairs(spread & (0x81C081C0 - (1 << 32)), scales)
    return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def decode(words: tl.tensor, scale_bits: tl.tensor) -> tl.tensor:
    """[rows, K/8] words and [rows, K/16] scales to BF16 [rows, K] in K order, at 2^-8 of their value."""
    N: tl.constexpr = words.shape[0]
    K: tl.constexpr = words.shape[1] * 8
    # E4M3's bits, moved into a BF16, are 2^-120 of their value, subnormals too. Times 2^127 and 2^111.
    scales = scale_bits.to(tl.int32) * 0x00100010
    scales = _multiply_pairs(scales, tl.full(scales.shape, 0x7F007F00, tl.int32))
    scales = _multiply_pairs(scales, tl.full(scales.shape, 0x77007700, tl.int32))
    scales = tl.reshape(tl.join(scales, scales), words.shape)
    even = tl.join(_decode_pair(words, 0, scales), _decode_pair(words >> 8, 0, scales))
    odd = tl.join(_decode_pair(words, 4, scales), _decode_pair(words >> 8, 4, scales))
    values = tl.reshape(tl.join(even, odd), (N, K // 64, 4, 2, 2, 4))
    return tl.reshape(tl.permute(values, (0, 1, 3, 5, 2, 4)), (N, K))


@triton.jit
def _load_columns(at: tl.tensor, column: tl.tensor, END: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    return tl.load(at + column) if END % STEP == 0 else tl.load(at + column, column < END, 0)


@triton.jit
def _packed_gemm(
    X: tl.tensor, X_OUTER: tl.tensor, SOURCES: tl.tensor, OFFSETS: tl.tensor,
    WORDS: tl.tensor, SCALES: tl.tensor, W_OUTER: tl.tensor, Y: tl.tensor,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PADDED: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    expert, first, end = find_tile(OFFSETS, tl.program_id(0) // COLUMN_TILES, E, BM)
    if first >= end:
        return
    rows = first + tl.arange(0, BM)
    sources = tl.minimum(rows, end - 1)
    if SOURCES is not None:
        sources = tl.load(SOURCES + sources)
    n = tl.program_id(0) % COLUMN_TILES * BN + tl.arange(0, BN)
    w_rows = expert * N + (n if N % BN == 0 else tl.minimum(n, N - 1))

    x_at = X + sources.to(tl.int64)[:, None] * PADDED
    words_at, scales_at = WORDS + w_rows[:, None] * (K // 8), SCALES + w_rows[:, None] * (K // 16)
    acc = tl.zeros((BN, BM), tl.float32)
    for step in range((K + BK - 1) // BK):
        words = _load_columns(words_at, step * (BK // 8) + tl.arange(0, BK // 8)[None, :], K // 8, BK // 8)
        scales = _load_columns(scales_at, step * (BK // 16) + tl.arange(0, BK // 16)[None, :], K // 16, BK // 16)
        x = _load_columns(x_at, step * BK + tl.arange(0, BK)[None, :], PADDED, BK)
        acc = tl.dot(decode(words, scales), x.T, acc)

    outer = tl.load(X_OUTER + sources)[None, :] * tl.load(W_OUTER + w_rows)[:, None]
    y = (acc * 256.0 * outer).to(tl.bfloat16)
    tl.store(Y + rows.to(tl.int64)[None, :] * N + n[:, None], y, (rows < end)[None, :] & (n < N)[:, None])


def packed_gemm(x: Tensor, x_outer: Tensor, sources: Tensor | None, offsets: Tensor, weight: QuantizedTensor) -> Tensor:
    """Row r of the result is x[sources[r]], or x[r], times the transposed weight of r's expert."""
    (experts, n), k = weight.outer_scale.shape, weight.codes.shape[2] * 2
    rows = len(x if sources is None else sources)
    y = x.new_empty(rows, n)
    settings = launch.packed_gemm(rows, experts, n, k, x.device)
    grid = (most_tiles(rows, experts, settings["BM"]) * triton.cdiv(n, settings["BN"]),)
    words, scales = weight.codes.view(torch.int32), weight.block_scales.view(torch.uint8)
    _packed_gemm[grid](
        x, x_outer, sources, offsets, words, scales, weight.outer_scale, y, experts, n, k, x.shape[1], **settings
    )
    return y
