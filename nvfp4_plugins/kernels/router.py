"""The router's top-k choice of experts. For a few tokens, the same kernel also builds the `Routes`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import SigmoidScores
from . import launch
from .overlap import wait_for_inputs
from .routing import Routes, empty_routes, route, write_tiles
from .sizes import next_power_of_2

_UNIT = tl.constexpr(float(1 << 50))
"""The largest term of the fixed-point sums, which are the same in any order."""


@triton.jit
def _keys(score: tl.tensor, number: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """Returns integer sort keys that order by score and prefer the lower `number`. They are distinct even for NaN."""
    bits = (score + 0.0).to(tl.int32, bitcast=True)
    bits = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    if WIDE:
        return (bits.to(tl.int64) << 16) | (0xFFFF - number)
    else:  # a BF16 score leaves the low 16 bits free
        return (bits & -65536) | (0xFFFF - number)


@triton.jit
def _ranks(keys: tl.tensor, allowed: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Returns the rank of each of a row's K largest allowed keys, and K for the others. Equal keys share a rank."""
    LOWEST: tl.constexpr = -(1 << (keys.dtype.primitive_bitwidth - 1))
    keys, rank = tl.where(allowed, keys, LOWEST), tl.full(keys.shape, K, tl.int32)
    for i in tl.static_range(K):
        best = keys == tl.max(keys, 1)[:, None]
        rank, keys = tl.where(best, i, rank), tl.where(best, LOWEST, keys)
    return rank


@triton.jit
def _in_best_groups(
    score: tl.tensor, e: tl.tensor, E: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Returns a mask of the experts in the TOP_GROUPS groups whose two best scores have the largest sum."""
    group, keys, sums = e // (E // GROUPS), _keys(score, e, True), tl.zeros_like(score)
    for g in tl.static_range(GROUPS):
        rank = _ranks(keys, group == g, 2)
        # Only two terms are not zero, so the order of this sum does not matter.
        sums = tl.where(group == g, tl.sum(tl.where(rank < 2, score, 0.0), 1)[:, None], sums)
    return _ranks(_keys(sums, group, True), e < E, TOP_GROUPS) < TOP_GROUPS


@triton.jit
def _choose(
    LOGITS: tl.tensor, BIAS: tl.tensor, WEIGHTS: tl.tensor, token: tl.tensor, e: tl.tensor, count: int,
    E: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Chooses the experts and writes their routing weights. GROUPS is None for a softmax router.

    Returns each (token, expert) pair's column in WEIGHTS, or TOP_K if the expert is not chosen.
    """
    at = LOGITS + tl.minimum(token, count - 1) * E + e
    logits = tl.load(at, e < E, -float("inf")).to(tl.float32)
    if GROUPS is None:
        slot = _ranks(_keys(logits, e, False), e < E, TOP_K)
        p = tl.exp(logits.to(tl.float64) - tl.max(logits, 1)[:, None].to(tl.float64))
        terms = tl.where(slot < TOP_K, p, 0.0) if RENORMALIZE else p
        p *= _UNIT / tl.sum((terms * _UNIT).to(tl.int64), 1)[:, None].to(tl.float64)
        p = tl.where(logits == logits, p, float("nan"))
    else:
        p = 1.0 / (1.0 + tl.exp(-logits.to(tl.float64)))
        score, allowed = p.to(tl.float32), e < E
        if BIAS is not None:
            score += tl.load(BIAS + e, e < E, 0.0)
        if TOP_GROUPS < GROUPS:
            allowed = allowed & _in_best_groups(score, e, E, GROUPS, TOP_GROUPS)
        slot = _ranks(_keys(score, e, True), allowed, TOP_K)
        if RENORMALIZE:
            terms = tl.where(slot < TOP_K, p, 0.0)
            unit = _UNIT / tl.maximum(tl.max(terms, 1), 1e-30)[:, None]
            p *= 1.0 / (tl.sum((terms * unit).to(tl.int64), 1)[:, None].to(tl.float64) / unit + 1e-20)
        p *= tl.full(p.shape, SCALE, tl.float64)
    tl.store(WEIGHTS + token * TOP_K + slot, p.to(tl.float32).to(tl.bfloat16), (slot < TOP_K) & (token < count))
    return slot


@triton.jit
def _is_real(SLOTS: tl.tensor, token: tl.tensor, count: int) -> tl.tensor:
    if SLOTS is None:
        return token < count
    else:
        return tl.load(SLOTS + token, token < count, -1) >= 0


@triton.jit(do_not_specialize=["count"])
def _top_k(
    LOGITS: tl.tensor, BIAS: tl.tensor, SLOTS: tl.tensor, WEIGHTS: tl.tensor, INDEX: tl.tensor, count: int,
    E: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SCALE: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    e, real = tl.arange(0, next_power_of_2(E))[None, :], _is_real(SLOTS, token, count)
    slot = _choose(LOGITS, BIAS, WEIGHTS, token, e, count, E, TOP_K, RENORMALIZE, GROUPS, TOP_GROUPS, SCALE)
    tl.store(INDEX + token * TOP_K + slot, tl.where(real, e, -1), (slot < TOP_K) & (token < count))


@triton.jit(do_not_specialize=["count", "most"])
def _top_k_and_route(
    LOGITS: tl.tensor, BIAS: tl.tensor, SLOTS: tl.tensor, WEIGHTS: tl.tensor,
    OFFSETS: tl.tensor, TOKENS: tl.tensor, ROWS_OF: tl.tensor, SLOT_OF: tl.tensor, TILES: tl.tensor,
    count: int, most: int,
    E: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SCALE: tl.constexpr, BM: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    # Triton 3.6 fails to compile this kernel for fewer values than a warp has threads.
    token, expert = tl.arange(0, ROWS)[:, None], tl.arange(0, max(32, next_power_of_2(E)))
    e, real = expert[None, :], _is_real(SLOTS, token, count)
    slot = _choose(LOGITS, BIAS, WEIGHTS, token, e, count, E, TOP_K, RENORMALIZE, GROUPS, TOP_GROUPS, SCALE)
    chosen = (slot < TOP_K) & (token < count)
    routed = (chosen & real).to(tl.int32)
    sizes = tl.sum(routed, 0)
    ends = tl.cumsum(sizes, 0)
    row = (ends - sizes)[None, :] + tl.cumsum(routed, 0) - routed
    place = token * TOP_K + tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(TOKENS + row, token, chosen & real)
    tl.store(ROWS_OF + place, tl.where(real, row, -1), chosen)
    tl.store(SLOT_OF + place, slot, chosen)
    tl.store(OFFSETS, 0)
    tl.store(OFFSETS + 1 + expert, ends, expert < E)
    write_tiles(TILES, sizes, ends, most, BM)


def _rule(logits: Tensor, k: int, renormalize: bool, sigmoid: SigmoidScores | None) -> tuple[object, ...]:
    """Returns the kernels' arguments from E to SCALE."""
    return logits.shape[1], k, renormalize, *(sigmoid[1:] if sigmoid else (None, None, None))


def top_k(
    logits: Tensor, k: int, renormalize: bool, sigmoid: SigmoidScores | None = None, slots: Tensor | None = None,
    ids: torch.dtype = torch.int64,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the weights and ids of each token's k best experts. See `reference.strict.top_k`.

    Padding tokens, whose KV cache slot in `slots` [tokens] is -1, get the expert id -1. `ids` is the ids' dtype.
    """
    count, settings = len(logits), launch.top_k()
    weights, index = (logits.new_empty(count, k, dtype=dtype) for dtype in (torch.bfloat16, ids))
    _top_k[(triton.cdiv(count, settings["ROWS"]),)](
        logits, sigmoid and sigmoid.bias, slots, weights, index, count, *_rule(logits, k, renormalize, sigmoid),
        enable_fp_fusion=False, **settings, **launch.overlap(logits.device),
    )  # fmt: skip
    return weights, index


def top_k_and_route(
    logits: Tensor, k: int, renormalize: bool, sigmoid: SigmoidScores | None, slots: Tensor | None, gemm: launch.Gemm
) -> tuple[Tensor, Routes]:
    """Returns the BF16 weights [tokens, k] of `top_k` and the routes of its ids, in one launch for small batches."""
    count, experts = logits.shape
    if (settings := launch.top_k_and_route(count)) is None:
        # The ids are int32 because every program of `route` reads all of them.
        weights, index = top_k(logits, k, renormalize, sigmoid, slots, torch.int32)
        return weights, route(index, experts, gemm)
    weights, routes = (
        logits.new_empty(count, k, dtype=torch.bfloat16),
        empty_routes(count, k, experts, gemm, logits.device),
    )
    _top_k_and_route[(1,)](
        logits, sigmoid and sigmoid.bias, slots, weights, *routes[:5], count, len(routes.tiles),
        *_rule(logits, k, renormalize, sigmoid), routes.settings["BM"],
        enable_fp_fusion=False, **settings, **launch.overlap(logits.device),
    )  # fmt: skip
    return weights, routes
