"""The grouped GEMM on packed NVFP4 weights and 16-bit tensor cores, which learner and sampler both use.

A code times its block scale is exact in BF16, so the 16-bit tensor cores multiply the true operands. The weights are
the left operand, which Hopper reads from registers, so they are decoded there and never written to memory.

Decoding permutes each 64 values along K, into what we call K order. Four threads share a weight row, and each decodes
one block of 16 from two 32-bit words. Nibbles `pair` and `pair + 4` of a word fill one register. So the matmul sees

    element 16 * block + 8 * word + 4 * half + pair    at position    32 * word + 8 * pair + 2 * block + half

and `quantize.operand` writes the activations in that order. It is the same for every tile shape.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..format import PackedWeight
from ..operands import Clamp
from . import launch
from .overlap import wait_for_inputs
from .quantize import in_k_order
from .rounding import activation, swiglu
from .routing import Routes, read_tile


@triton.jit
def _multiply_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiplies the two BF16 values in each 32-bit word of `a` by those in `b`."""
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
    return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16))


@triton.jit
def decode(words: tl.tensor, scale_bits: tl.tensor) -> tl.tensor:
    """Decodes words [rows, K/8] and scale bits [rows, K/16] to BF16 [rows, K] in K order, scaled by 2^-8."""
    N: tl.constexpr = words.shape[0]
    K: tl.constexpr = words.shape[1] * 8
    # Shifting E4M3's bits into a BF16 gives 2^-120 times their value, even for subnormals. The next two lines multiply
    # that by 2^127 and 2^111.
    scales = scale_bits.to(tl.int32) * 0x00100010
    scales = _multiply_pairs(scales, tl.full(scales.shape, 0x7F007F00, tl.int32))
    scales = _multiply_pairs(scales, tl.full(scales.shape, 0x77007700, tl.int32))
    scales = tl.reshape(tl.join(scales, scales), words.shape)
    even = tl.join(_decode_pair(words, 0, scales), _decode_pair(words >> 8, 0, scales))
    odd = tl.join(_decode_pair(words, 4, scales), _decode_pair(words >> 8, 4, scales))
    values = tl.reshape(tl.join(even, odd), (N, K // 64, 4, 2, 2, 4))
    # The cast comes last because, for sm_100, Triton fails on a dot that directly follows this reshape.
    return tl.reshape(tl.permute(values, (0, 1, 3, 5, 2, 4)), (N, K)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _finished(acc: tl.tensor) -> tl.tensor:
    """Makes Triton wait for a matmul, or the next step would decode into registers that the tensor core still reads.

    This works around triton-lang/triton#9433, which shows as a rare NaN, most often on a GPU that processes share.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, is_pure=True, pack=1)


@triton.jit
def in_tiles(BN: tl.constexpr, COLUMNS: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    """Returns the offsets of [BN, COLUMNS] elements that are stored as consecutive tiles of [BN, ACROSS]."""
    row, column = tl.arange(0, BN)[:, None], tl.arange(0, COLUMNS)[None, :]
    return row * ACROSS + (column if COLUMNS == ACROSS else column // ACROSS * (BN * ACROSS) + column % ACROSS)


@triton.jit
def _scaled(
    acc: tl.tensor, x_outer: tl.tensor, W_OUTER: tl.tensor, BIAS: tl.tensor, expert: tl.tensor, n: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiplies acc [weight rows n, rows of x] by both outer scales, adds the bias, and rounds to BF16."""
    scale = x_outer[None, :] * tl.load(W_OUTER + expert * N + n, n < N, 0.0)[:, None]
    if BIAS is None:
        return (acc * scale).to(tl.bfloat16)
    else:
        bias = tl.load(BIAS + expert * N + n, n < N, 0.0).to(tl.float32)
        return tl.fma(acc, scale, tl.broadcast_to(bias[:, None], acc.shape)).to(tl.bfloat16)


@triton.jit
def store_scaled(
    Y: tl.tensor, acc: tl.tensor, x_outer: tl.tensor, W_OUTER: tl.tensor, BIAS: tl.tensor, expert: tl.tensor,
    band: tl.tensor, rows: tl.tensor, end: tl.tensor, N: tl.constexpr,
) -> None:  # fmt: skip
    """Applies the outer scales and the bias to FP32 acc [BN, BM], and stores its transpose in Y [rows, N].

    A band is BN consecutive rows of the weight, and so BN columns of Y. Rows from `end` on are not stored.
    """
    n = band * acc.shape[0] + tl.arange(0, acc.shape[0])
    live = (rows < end)[None, :] & (n < N)[:, None]
    tl.store(Y + rows.to(tl.int64)[None, :] * N + n[:, None], _scaled(acc, x_outer, W_OUTER, BIAS, expert, n, N), live)


@triton.jit
def _tile(
    X: tl.tensor, X_OUTER: tl.tensor, SOURCES: tl.tensor, WORDS: tl.tensor, SCALES: tl.tensor, W_OUTER: tl.tensor,
    BIAS: tl.tensor, Y: tl.tensor, expert: tl.tensor, first: tl.tensor, end: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    BANDS: tl.constexpr = (N + BN - 1) // BN
    band = tl.program_id(0) % BANDS
    rows = first + tl.arange(0, BM)
    live = rows < end
    sources = rows if SOURCES is None else tl.load(SOURCES + rows, live, 0)
    x_outer = tl.full((BM,), 1.0, tl.float32) if X_OUTER is None else tl.load(X_OUTER + sources, live, 0.0)

    x_at = X + sources.to(tl.int64)[:, None] * K + tl.arange(0, BK)[None, :]
    words_at, scales_at = in_tiles(BN, BK // 8, 8), in_tiles(BN, BK // 16, 4)
    own = expert * BANDS + band
    if GATED:
        # SwiGLU needs gate and up in one tile, so take half a band of the gate's rows and then the same rows of up.
        side, i = tl.arange(0, BN) // (BN // 2), tl.arange(0, BN) % (BN // 2)
        half = band + side * BANDS
        own, n = expert * BANDS, half * (BN // 2) + i
        skip = (half // 2 * (BN * K // 64) + (half % 2 - side) * (BN // 2))[:, None]
        words_at, scales_at = words_at + skip * 8, scales_at + skip * 4
    acc = tl.zeros((BN, BM), tl.float32)
    for step in range(K // BK):
        words = tl.load(WORDS + own * (BN * K // 8) + step * (BN * BK // 8) + words_at)
        scales = tl.load(SCALES + own * (BN * K // 16) + step * (BN * BK // 16) + scales_at)
        acc = _finished(tl.dot(decode(words, scales), tl.load(x_at + step * BK, live[:, None], 0.0).T, acc))
    if GATED:
        y = _scaled(acc * 256.0, x_outer, W_OUTER, BIAS, expert, n, N).T
        gate, up = tl.split(tl.permute(tl.reshape(y, (BM, 2, BN // 2)), (0, 2, 1)))
        at = Y + rows.to(tl.int64)[:, None] * (N // 2) + band * (BN // 2) + tl.arange(0, BN // 2)[None, :]
        tl.store(at, in_k_order(swiglu(gate, up, ALPHA, LIMIT).to(tl.bfloat16)), live[:, None])
    else:
        store_scaled(Y, acc * 256.0, x_outer, W_OUTER, BIAS, expert, band, rows, end, N)


@triton.jit
def _packed_gemm(
    X: tl.tensor, X_OUTER: tl.tensor, SOURCES: tl.tensor, TILES: tl.tensor,
    WORDS: tl.tensor, SCALES: tl.tensor, W_OUTER: tl.tensor, BIAS: tl.tensor, Y: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one output tile. K includes the padding, and BN is the number of rows in a tile of the weight."""
    wait_for_inputs(OVERLAP)
    expert, first, end = read_tile(TILES, tl.program_id(0) // ((N + BN - 1) // BN))
    if first >= end:
        return
    # Tiles of 128 rows are compute-bound, so an expert's last rows use a tile of 64 if they fit.
    if BM == 128 and end - first <= 64:
        _tile(
            X, X_OUTER, SOURCES, WORDS, SCALES, W_OUTER, BIAS, Y, expert, first, end,
            N, K, GATED, ALPHA, LIMIT, 64, BN, BK,
        )  # fmt: skip
    else:
        _tile(
            X, X_OUTER, SOURCES, WORDS, SCALES, W_OUTER, BIAS, Y, expert, first, end,
            N, K, GATED, ALPHA, LIMIT, BM, BN, BK,
        )  # fmt: skip


def packed_gemm(
    x: Tensor, x_outer: Tensor | None, routes: Routes, weight: PackedWeight, *, by_token: bool, gated: bool = False,
    bias: Tensor | None = None, clamp: Clamp | None = None,
) -> Tensor:  # fmt: skip
    """Computes x @ weight.T + bias for each row with its expert's weight and bias, and returns BF16 [rows, N].

    `x` and `x_outer` are as `quantize.operand` returns them, and None stands for outer scales of 1. `x` is [rows, K],
    or with `by_token` [tokens, K], of which each row reads its token. `weight` is [E, N, K], and `bias` is [E, N].

    With `gated` it applies SwiGLU and returns [rows, N / 2] in K order. N must then be a multiple of TILE_ROWS.
    """
    n, k = weight.outer_scale.shape[1], x.shape[1]
    y, sources = x.new_empty(len(routes.tokens), n // 2 if gated else n), routes.tokens if by_token else None
    settings = {**routes.settings, "BK": math.gcd(k, routes.settings["BK"]), **launch.overlap(x.device)}
    _packed_gemm[(len(routes.tiles) * weight.codes.shape[1],)](
        x, x_outer, sources, routes.tiles, weight.codes.view(torch.int32), weight.block_scales, weight.outer_scale,
        bias, y, n, k, gated, *activation(clamp), **settings,
    )  # fmt: skip
    return y
