"""RMSNorm and RoPE, as separate kernels and fused with the write to the paged KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import KvCache, Rotation
from . import launch
from .kv_cache import hadamard, store_codes
from .overlap import wait_for_inputs
from .sizes import next_power_of_2


@triton.jit
def inverse_rms(x: tl.tensor, K: tl.constexpr, eps: float) -> tl.tensor:
    """Returns 1 / sqrt(mean(x^2) + eps) as [rows, 1]. `x` holds BF16 values in FP32, with zeros from column K on.

    The squares are summed as integers, in a unit that depends on the row's largest value. So the order of the sum does
    not matter, and kernels with any layout get the same bits.
    """
    exponent = tl.maximum(tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1) >> 23, 24)
    # Scale the largest value to below 2^24, so that the sum of 2^15 squares fits in an int64.
    scaled = x * ((277 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    total = tl.sum((scaled * scaled).to(tl.int64), 1).to(tl.float32)
    unit = ((exponent - 23) << 23).to(tl.float32, bitcast=True)
    mean = tl.div_rn(total, tl.full(total.shape, K, tl.float32)) * unit * unit
    factor = tl.div_rn(tl.full(mean.shape, 1.0, tl.float32), tl.sqrt_rn(mean + eps))
    return tl.where(exponent < 255, factor, float("nan"))[:, None]


@triton.jit
def to_bf16(x: tl.tensor) -> tl.tensor:
    """Rounds FP32 values to BF16, and returns them in FP32."""
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def normed(x: tl.tensor, factor: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Returns BF16(BF16(x * factor) * weight) in FP32, where `factor` comes from `inverse_rms`."""
    return to_bf16(to_bf16(x * factor) * weight.to(tl.float32))


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    X: tl.tensor, W: tl.tensor, Y: tl.tensor, count: int, eps: float,
    K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    rows, k = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, WIDTH)[None, :]
    live = (rows < count) & (k < K)
    x = tl.load(X + rows * K + k, live, 0.0).to(tl.float32)
    tl.store(Y + rows * K + k, normed(x, inverse_rms(x, K, eps), tl.load(W + k, k < K)).to(tl.bfloat16), live)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Applies RMSNorm over the last dimension. See `reference.strict.rms_norm`."""
    y, k = torch.empty_like(x), x.shape[-1]
    grid, settings = launch.rows(x.numel() // k, k)
    _rms_norm[grid](x, weight, y, x.numel() // k, eps, k, **settings, **launch.overlap(x.device))
    return y


@triton.jit
def _partners(at: tl.tensor, d: tl.tensor, live: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Loads the value that RoPE pairs with the one at each address. `d` is that address's column in its head."""
    later = tl.load(at + HALF, live & (d < HALF), 0.0)
    return tl.where(d < HALF, later, tl.load(at - HALF, live & (d >= HALF) & (d < 2 * HALF), 0.0)).to(tl.float32)


@triton.jit
def _wave(WAVE: tl.tensor, d: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Loads a token's HALF cosines or sines, repeated for both halves of the rotated columns."""
    first = tl.load(WAVE + d, d < HALF, 0.0)
    return tl.where(d < HALF, first, tl.load(WAVE - HALF + d, (d >= HALF) & (d < 2 * HALF), 0.0)).to(tl.float32)


@triton.jit
def _rotated(
    X: tl.tensor, head: tl.tensor, d: tl.tensor, live: tl.tensor, NORM: tl.tensor, eps: float,
    COS: tl.tensor, SIN: tl.tensor, token: tl.tensor, D: tl.constexpr, HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns some of a token's heads in BF16. Given COS, it applies any RMSNorm and then RoPE."""
    # Broadcasting gives every load the heads' shape, and therefore their layout.
    d = tl.broadcast_to(d, live.shape)
    x = tl.load(X + head * D + d, live, 0.0).to(tl.float32)
    if COS is not None:
        partners = _partners(X + head * D + d, d, live, HALF)
        cos, sin = _wave(COS + token * HALF, d, HALF), _wave(SIN + token * HALF, d, HALF)
        if NORM is not None:
            weight, partner_weights = tl.load(NORM + d, d < D, 0.0), _partners(NORM + d, d, d < D, HALF)
            factor = inverse_rms(x, D, eps)
            x, partners = normed(x, factor, weight), normed(partners, factor, partner_weights)
        straight, across = x * cos, partners * sin
        x = tl.where(d < HALF, straight - across, tl.where(d < 2 * HALF, straight + across, x))
    return x.to(tl.bfloat16)


@triton.jit
def _rope(
    X: tl.tensor, COS: tl.tensor, SIN: tl.tensor, Y: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.arange(0, next_power_of_2(HEADS))[:, None], tl.arange(0, next_power_of_2(D))[None, :]
    first, live = token * (HEADS * D), (head < HEADS) & (d < D)
    tl.store(Y + first + head * D + d, _rotated(X + first, head, d, live, None, 0.0, COS, SIN, token, D, HALF), live)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to BF16 [tokens, heads, size]. See `reference.strict.rope`."""
    y = torch.empty_like(x)
    _rope[(len(x),)](x, cos, sin, y, *x.shape[1:], cos.shape[1], enable_fp_fusion=False)
    return y


@triton.jit
def _rotate_into_cache(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Q_OUT: tl.tensor, K_CACHE: tl.tensor, V_CACHE: tl.tensor,
    K_SCALES: tl.tensor, V_SCALES: tl.tensor, SLOTS: tl.tensor,
    COS: tl.tensor, SIN: tl.tensor, Q_NORM: tl.tensor, K_NORM: tl.tensor, eps: float,
    Q_STEP: tl.constexpr, K_STEP: tl.constexpr, V_STEP: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STEP: tl.constexpr, KEY_STEP: tl.constexpr, HEAD_STEP: tl.constexpr,
    SCALE_PAGE_STEP: tl.constexpr, SCALE_KEY_STEP: tl.constexpr, SCALE_HEAD_STEP: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, BH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A token's last program handles its keys and values, and each of its other programs handles BH query heads."""
    wait_for_inputs(OVERLAP)
    PARTS: tl.constexpr = (HEADS + BH - 1) // BH + 1
    token, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    d = tl.arange(0, next_power_of_2(D))[None, :]
    if part < PARTS - 1:
        head = part * BH + tl.arange(0, BH)[:, None]
        live = (head < HEADS) & (d < D)
        q = _rotated(Q + token * Q_STEP, head, d, live, Q_NORM, eps, COS, SIN, token, D, HALF)
        if K_SCALES is not None:
            q = hadamard(q, D).to(tl.bfloat16)
        tl.store(Q_OUT + token * (HEADS * D) + head * D + d, q, live)
    else:
        kv_head = tl.arange(0, next_power_of_2(KV_HEADS))[:, None]
        present = (kv_head < KV_HEADS) & (d < D)
        slot, v = tl.load(SLOTS + token).to(tl.int64), tl.load(V + token * V_STEP + kv_head * D + d, present, 0.0)
        k = _rotated(K + token * K_STEP, kv_head, d, present, K_NORM, eps, COS, SIN, token, D, HALF)
        each, page, key = tl.arange(0, next_power_of_2(KV_HEADS)), slot // PAGE, slot % PAGE
        target = page * PAGE_STEP + key * KEY_STEP + each * HEAD_STEP
        if K_SCALES is None:
            tl.store(K_CACHE + target[:, None] + d, k, present & (slot >= 0))
            tl.store(V_CACHE + target[:, None] + d, v, present & (slot >= 0))
        else:
            scale = page * SCALE_PAGE_STEP + key * SCALE_KEY_STEP + each * SCALE_HEAD_STEP
            written = (each < KV_HEADS) & (slot >= 0)
            store_codes(K_CACHE + target, K_SCALES + scale, hadamard(k, D), written, D)
            store_codes(V_CACHE + target, V_SCALES + scale, v.to(tl.float32), written, D)


def rotate_into_cache(
    q: Tensor, k: Tensor, v: Tensor, cache: KvCache, slots: Tensor, rotation: Rotation | None
) -> Tensor:
    """Caches the rotated keys and the values, and returns the queries. See `reference.strict.rotate_into_cache`."""
    (_, heads, size), out = q.shape, q.new_empty(q.shape)
    settings = launch.heads(len(q), heads)
    _rotate_into_cache[(len(slots) * (triton.cdiv(heads, settings["BH"]) + 1),)](
        q, k, v, out, *cache, slots, *(rotation or (None, None, None, None, 0.0)),
        q.stride(0), k.stride(0), v.stride(0), cache.keys.shape[1], *cache.keys.stride()[:3],
        *((0, 0, 0) if cache.key_scales is None else cache.key_scales.stride()),
        heads, k.shape[1], size, rotation.cos.shape[1] if rotation else 0,
        enable_fp_fusion=False, **settings, **launch.overlap(q.device),
    )  # fmt: skip
    return out
