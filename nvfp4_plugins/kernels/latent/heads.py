"""The steps before and after latent attention itself: the per-head linears, and the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from ...operands import LatentRotation
from .. import launch
from ..gemm import columns, product
from ..overlap import wait_for_inputs
from ..rowwise import inverse_rms, normed
from ..sizes import next_power_of_2


@triton.jit(do_not_specialize=["count"])
def _head_linear(
    X: tl.tensor, W: tl.tensor, Y: tl.tensor, count: int, N: tl.constexpr, K: tl.constexpr,
    X_STEP: tl.constexpr, X_HEAD_STEP: tl.constexpr, Y_STEP: tl.constexpr, Y_HEAD_STEP: tl.constexpr,
    W_HEAD_STEP: tl.constexpr, N_STEP: tl.constexpr, K_STEP: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    head, column = tl.program_id(1), tl.program_id(0) % COLUMN_TILES * BN
    rows, n = (tl.program_id(0) // COLUMN_TILES * BM + tl.arange(0, BM)).to(tl.int64), column + tl.arange(0, BN)
    w_at = W + head * W_HEAD_STEP + columns(column, N, BN) * N_STEP
    acc = product(X + head * X_HEAD_STEP + rows * X_STEP, rows < count, w_at, K, K_STEP, BK)
    at = Y + head * Y_HEAD_STEP + rows[:, None] * Y_STEP + n[None, :]
    tl.store(at, acc.to(tl.bfloat16), (rows < count)[:, None] & (n < N)[None, :])


def head_linear(x: Tensor, weight: Tensor, y: Tensor) -> None:
    """Writes y[t, h, :N] = weight[h] @ x[t, h, :K] in BF16, for a weight of [heads, N, K] with any strides."""
    (heads, n, k), settings = weight.shape, launch.head_linear(len(x))
    grid = (triton.cdiv(len(x), settings["BM"]) * triton.cdiv(n, settings["BN"]), heads)
    steps = *x.stride()[:2], *y.stride()[:2], *weight.stride()
    _head_linear[grid](x, weight, y, len(x), n, k, *steps, **settings, **launch.overlap(x.device))


@triton.jit
def _rotate(
    X: tl.tensor, Y: tl.tensor, live: tl.tensor, COS: tl.tensor, SIN: tl.tensor, token: tl.tensor,
    HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    """Applies RoPE from X to Y, which hold one pointer per row as [rows, 1]. If COS is None, it only copies."""
    i = tl.arange(0, next_power_of_2(HALF))[None, :]
    live &= i < HALF
    a = tl.load(X + (2 * i if INTERLEAVED else i), live, 0.0).to(tl.float32)
    b = tl.load(X + (2 * i + 1 if INTERLEAVED else i + HALF), live, 0.0).to(tl.float32)
    if COS is not None:
        cos = tl.load(COS + token * HALF + i, i < HALF, 0.0).to(tl.float32)
        sin = tl.load(SIN + token * HALF + i, i < HALF, 0.0).to(tl.float32)
        a, b = a * cos - b * sin, b * cos + a * sin
    tl.store(Y + i, a.to(tl.bfloat16), live)
    tl.store(Y + i + HALF, b.to(tl.bfloat16), live)


@triton.jit
def _latent_into_cache(
    Q: tl.tensor, LATENT: tl.tensor, Q_OUT: tl.tensor, CACHE: tl.tensor, SLOTS: tl.tensor,
    COS: tl.tensor, SIN: tl.tensor, INTERLEAVED: tl.constexpr, NORM: tl.tensor, eps: float,
    Q_STEP: tl.constexpr, Q_HEAD_STEP: tl.constexpr, LATENT_STEP: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STEP: tl.constexpr, KEY_STEP: tl.constexpr,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A token's first program rotates its queries' RoPE channels, and its second one writes its latent to the cache."""
    wait_for_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 0:
        head = tl.arange(0, next_power_of_2(HEADS))[:, None]
        ends = Q_OUT + (token * HEADS + head) * (RANK + ROPE) + RANK
        _rotate(
            Q + token * Q_STEP + head * Q_HEAD_STEP + PLAIN, ends, head < HEADS, COS, SIN, token, ROPE // 2, INTERLEAVED
        )
    else:
        slot = tl.load(SLOTS + token + tl.zeros((1, 1), tl.int32)).to(tl.int64)
        source, target = LATENT + token * LATENT_STEP, CACHE + slot // PAGE * PAGE_STEP + slot % PAGE * KEY_STEP
        d = tl.arange(0, next_power_of_2(RANK))[None, :]
        x = tl.load(source + d, d < RANK, 0.0).to(tl.float32)
        if NORM is not None:
            x = normed(x, inverse_rms(x, RANK, eps), tl.load(NORM + d, d < RANK, 0.0))
        tl.store(target + d, x.to(tl.bfloat16), (slot >= 0) & (d < RANK))
        _rotate(source + RANK, target + RANK, slot >= 0, COS, SIN, token, ROPE // 2, INTERLEAVED)


def into_cache(
    q: Tensor,
    latent: Tensor,
    absorbed: Tensor,
    cache: Tensor,
    slots: Tensor,
    rank: int,
    rotation: LatentRotation | None,
) -> None:
    """Applies any `rotation`, and writes the latents [tokens, rank + rope] to their cache slots, skipping slot -1.

    The RoPE channels of q [tokens, heads, size] are rotated too, and written to `absorbed[..., rank:]`.
    """
    (_, heads, size), rope = q.shape, latent.shape[1] - rank
    _latent_into_cache[(len(slots), 2)](
        q, latent, absorbed, cache, slots, *(rotation or (None, None, False, None, 0.0)),
        *q.stride()[:2], latent.stride(0), cache.shape[1], *cache.stride()[:2], heads, size - rope, rank, rope,
        enable_fp_fusion=False, **launch.overlap(q.device),
    )  # fmt: skip
