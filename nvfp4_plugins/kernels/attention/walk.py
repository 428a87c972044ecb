"""Attention's portable inner loop: one tile of queries against a range of keys, for any head size and cache type."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...operands import KvCache
from ...sequences import Sequences
from ..kv_cache import load_codes
from .softmax import LN_2, LOG2_E, NO_SCORE, TILE, first_key, merge, merge_weights, normalize, segments


class Keys(NamedTuple):
    """A kernel argument that says where the keys and values are stored.

    TABLE is `Sequences.keys`. CODES is true for an 8-bit cache. PAGE is the page size, or 0 for flat keys and values.
    The STEP fields are strides in elements.
    """

    K: Any
    V: Any
    K_SCALES: Any
    V_SCALES: Any
    TABLE: Any
    CODES: Any
    PAGE: Any
    PAGE_STEP: Any
    KEY_STEP: Any
    HEAD_STEP: Any
    SCALE_PAGE_STEP: Any
    SCALE_KEY_STEP: Any
    SCALE_HEAD_STEP: Any


def describe_keys(cache: KvCache, sequences: Sequences) -> Keys:
    """Builds the `Keys` of a paged cache, or of flat keys and values [tokens, heads, size] wrapped in a `KvCache`.

    An 8-bit cache is viewed as int16, because the kernels read its codes in pairs.
    """
    k, v, k_scales, v_scales = cache
    if codes := k_scales is not None:
        k, v = k.view(torch.int16), v.view(torch.int16)
    page, steps = k.shape[1] if sequences.paged else 0, (k.stride(0), k.stride(-3), k.stride(-2))
    constants = codes, page, *steps, *((0, 0, 0) if k_scales is None else k_scales.stride())
    # A tuple argument of a kernel cannot hold None, so missing scales point at the keys instead.
    return Keys(k, v, *((k_scales, v_scales) if codes else (k, k)), sequences.keys, *map(tl.constexpr, constants))


@triton.jit
def inside(live: tl.tensor, d: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Returns the mask for a block [rows, WIDTH] of heads, whose size D is padded to a power of two."""
    return live[:, None] if d.shape[0] == D else live[:, None] & (d < D)[None, :]


@triton.jit
def _tile(
    X: tl.tensor, SCALES: tl.tensor, keys: Keys, base: tl.tensor, scale_base: tl.tensor, live: tl.tensor,
    D: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a tile of keys or values as BF16 [TILE, WIDTH], with zeros in the masked rows."""
    n, d = tl.arange(0, TILE), tl.arange(0, WIDTH)
    if not keys.CODES:
        return tl.load(X + base + (n[:, None] * keys.KEY_STEP + d[None, :]), inside(live, d, D), 0.0)
    else:
        return load_codes(X + base + n * keys.KEY_STEP, SCALES + scale_base + n * keys.SCALE_KEY_STEP, live, D, WIDTH)


@triton.jit
def walk(
    q: tl.tensor, position: tl.tensor, first_position: tl.tensor, keys: Keys, row: tl.tensor, kv_head: tl.tensor,
    first_segment: tl.tensor, end: tl.tensor, scale: float, D: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Attends q [BM, WIDTH] to one KV head, from `first_segment` up to key `end`. Returns `softmax`'s FP32 state.

    `row` is the sequence's offset in the table, and `position` [BM] holds the queries' positions. `first_position` is
    the earliest of them, and tiles that end before it need no causal mask. It is None if all queries are at the last
    key. Keys before the earliest query's window are not read, and a tile before a later query's window does not change
    that query's result.
    """
    BM: tl.constexpr = q.shape[0]
    n, TABLE, head = tl.arange(0, TILE), keys.TABLE + row, kv_head.to(tl.int64)
    if keys.PAGE == 0:
        first_row = tl.load(TABLE).to(tl.int64)
    top, total, acc = tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros(q.shape, tl.float32)
    if WINDOW is not None:
        start = tl.maximum((end if first_position is None else first_position + 1) - WINDOW, 0)
        first_segment = tl.maximum(first_segment, segments(start + 1) - 1)
    for segment in range(first_segment, segments(end)):
        part_top = tl.full((BM,), NO_SCORE, tl.float32)
        sums, part = tl.zeros((BM, 16), tl.float32), tl.zeros(q.shape, tl.float32)
        first = first_key(segment) if WINDOW is None else tl.maximum(first_key(segment), start)
        for tile in range(first // TILE, tl.cdiv(tl.minimum(end, first_key(segment + 1)), TILE)):
            key = tile * TILE
            if keys.PAGE == 0:
                page, within = 0, first_row + key
            else:
                page, within = tl.load(TABLE + key // keys.PAGE).to(tl.int64), key % keys.PAGE
            base = page * keys.PAGE_STEP + within * keys.KEY_STEP + head * keys.HEAD_STEP
            scale_base = page * keys.SCALE_PAGE_STEP + within * keys.SCALE_KEY_STEP + head * keys.SCALE_HEAD_STEP
            live = n < end - key if WINDOW is None else (n < end - key) & (n >= start - key)
            scores = tl.dot(q, _tile(keys.K, keys.K_SCALES, keys, base, scale_base, live, D, q.shape[1]).T)
            if WINDOW is not None:
                age = (position - key)[:, None] - n[None, :]
                scores = tl.where((age >= 0) & (age < WINDOW), scores, -float("inf"))
            elif first_position is None or key + TILE > first_position + 1:
                scores = tl.where(n[None, :] <= (position - key)[:, None], scores, -float("inf"))
            new_top = tl.maximum(part_top, tl.max(scores, 1) * scale)
            p = tl.exp2(tl.fma(scores, scale, -new_top[:, None])).to(tl.bfloat16)
            shrink, part_top = tl.exp2(part_top - new_top)[:, None], new_top
            sums = tl.dot(p, tl.full((TILE, 16), 1, tl.bfloat16), sums * shrink)
            values = _tile(keys.V, keys.V_SCALES, keys, base, scale_base, live, D, q.shape[1])
            part = tl.dot(p, values, part * shrink)
        top, total, acc = merge(top, total, acc, part_top, tl.max(sums, 1), part)
    return top, total, acc


@triton.jit
def store_result(
    OUT: tl.tensor, LSE: tl.tensor, SINKS: tl.tensor, top: tl.tensor, total: tl.tensor, acc: tl.tensor,
    token: tl.tensor, head: tl.tensor, live: tl.tensor, tokens: int, HEADS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Normalizes the state into OUT, BF16 [tokens, HEADS, D], and writes any LSE, FP32 [HEADS, tokens].

    A head's sink is merged last, as a segment with one key and no value.
    """
    if SINKS is not None:
        top, old, new = merge_weights(top, tl.load(SINKS + head, live, 0.0).to(tl.float32) * LOG2_E)
        total, acc = total * old + new, acc * old[:, None]
    d, row = tl.arange(0, acc.shape[1]), token.to(tl.int64) * HEADS + head
    tl.store(OUT + row[:, None] * D + d[None, :], normalize(total, acc), inside(live, d, D))
    if LSE is not None:
        tl.store(LSE + head.to(tl.int64) * tokens + token, (top + tl.log2(total)) * LN_2, live)
