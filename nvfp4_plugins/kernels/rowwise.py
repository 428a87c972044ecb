"""Strict alignment's operations on one row at a time: RMSNorm, RoPE and the router's choice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launch
from .sizes import next_power_of_2


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    X: tl.tensor, W: tl.tensor, Y: tl.tensor, count: int, eps: float,
    K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows, k = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, WIDTH)[None, :]
    live = (rows < count) & (k < K)
    x = tl.load(X + rows * K + k, live, 0.0).to(tl.float32)
    mean = (tl.sum(x.to(tl.float64) * x.to(tl.float64), 1) / K).to(tl.float32)
    factor = tl.div_rn(tl.full(mean.shape, 1.0, tl.float32), tl.sqrt_rn(mean + eps))
    normed = (x * factor[:, None]).to(tl.bfloat16).to(tl.float32)
    tl.store(Y + rows * K + k, (normed * tl.load(W + k, k < K).to(tl.float32)).to(tl.bfloat16), live)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y, k = torch.empty_like(x), x.shape[-1]
    grid, settings = launch.rows(x.numel() // k, k, fixed=True)
    _rms_norm[grid](x, weight, y, x.numel() // k, eps, k, **settings)
    return y


@triton.jit
def _rope(
    X: tl.tensor, COS: tl.tensor, SIN: tl.tensor, Y: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.arange(0, next_power_of_2(HEADS))[:, None], tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(COS + token * HALF + d).to(tl.float32), tl.load(SIN + token * HALF + d).to(tl.float32)
    at, live = (token * HEADS + head) * (2 * HALF) + d, head < HEADS
    a, b = tl.load(X + at, live).to(tl.float32), tl.load(X + at + HALF, live).to(tl.float32)
    tl.store(Y + at, (a * cos - b * sin).to(tl.bfloat16), live)
    tl.store(Y + at + HALF, (b * cos + a * sin).to(tl.bfloat16), live)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    y = torch.empty_like(x)
    _rope[(len(x),)](x, cos, sin, y, x.shape[1], x.shape[2] // 2, enable_fp_fusion=False)
    return y


@triton.jit
def _top_k(
    LOGITS: tl.tensor, WEIGHTS: tl.tensor, INDEX: tl.tensor, E: tl.constexpr, TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    token, e = tl.program_id(0).to(tl.int64), tl.arange(0, next_power_of_2(E))
    logits = tl.load(LOGITS + token * E + e, e < E, -float("inf")).to(tl.float32) + 0.0
    # One integer orders the experts: the BF16 logit, then the lower id. It is distinct even for NaN.
    bits = logits.to(tl.int32, bitcast=True)
    LOWEST: tl.constexpr = -(1 << 31)
    keys = tl.where(e < E, (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) & -65536) | (0xFFFF - e), LOWEST)
    slot = tl.full(e.shape, TOP_K, tl.int32)
    for i in tl.static_range(TOP_K):
        best = keys == tl.max(keys)
        slot, keys = tl.where(best, i, slot), tl.where(best, LOWEST, keys)
    chosen = slot < TOP_K
    p = tl.exp(logits.to(tl.float64) - tl.max(logits).to(tl.float64))
    p /= tl.sum(tl.where(chosen, p, 0.0) if RENORMALIZE else p)
    tl.store(WEIGHTS + token * TOP_K + slot, p.to(tl.float32).to(tl.bfloat16), chosen)
    tl.store(INDEX + token * TOP_K + slot, e, chosen)


def top_k(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    weights, index = logits.new_empty(len(logits), k), logits.new_empty(len(logits), k, dtype=torch.int64)
    _top_k[(len(logits),)](logits, weights, index, logits.shape[1], k, renormalize, num_warps=1, enable_fp_fusion=False)
    return weights, index
