"""Causal attention whose bits depend on a query and its keys alone.

Keys are taken in tiles and segments that count from the start of their sequence. Each segment gets a softmax of
its own, and segments merge in ascending order. So one program can walk them all, or several can share them.
Tiles beyond a query's position change nothing. The softmax's sum is a product with ones, because the tensor
cores add in one order for every tile shape and `tl.sum` does not.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..sequences import KEY_TILE, Sequences
from . import launch
from .sizes import next_power_of_2

TILE = tl.constexpr(KEY_TILE)
SEGMENT = tl.constexpr(1024)
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _merge(
    top: tl.tensor, total: tl.tensor, acc: tl.tensor, new_top: tl.tensor, new_total: tl.tensor, new_acc: tl.tensor
) -> tuple[tl.tensor, ...]:
    both = tl.maximum(top, new_top)
    old, new = tl.exp2(top - both), tl.exp2(new_top - both)
    return both, total * old + new_total * new, acc * old[:, None] + new_acc * new[:, None]


@triton.jit
def _normalize(total: tl.tensor, acc: tl.tensor) -> tl.tensor:
    factor = tl.div_rn(tl.full(total.shape, 1.0, tl.float32), tl.where(total == 0, 1.0, total))
    return (acc * factor[:, None]).to(tl.bfloat16)


@triton.jit
def _find_sequence(STARTS: tl.tensor, sequences: int, tile: tl.tensor, BQ: tl.constexpr) -> tl.tensor:
    """Sequence s owns the tiles from `start // BQ + s` on, which leaves room for all of its queries."""
    low, high = tl.zeros_like(tile), tl.zeros_like(tile) + sequences
    while high - low > 1:
        middle = (low + high) // 2
        after = tl.load(STARTS + middle) // BQ + middle <= tile
        low, high = tl.where(after, middle, low), tl.where(after, high, middle)
    return low


@triton.jit(do_not_specialize=["sequences", "tokens", "table_width", "segments"])
def _attend(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, LSE: tl.tensor, PARTS: tl.tensor, PART_SUMS: tl.tensor,
    STARTS: tl.tensor, KEY_COUNTS: tl.tensor, KEYS: tl.tensor, scale: float,
    sequences: int, tokens: int, table_width: int, segments: int,
    PAGE: tl.constexpr, PAGE_STEP: tl.constexpr, KEY_STEP: tl.constexpr, HEAD_STEP: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, DECODING: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    BQ: tl.constexpr = 1 if DECODING else BM // GROUP
    kv_head, m, d = tl.program_id(1), tl.arange(0, BM), tl.arange(0, D)
    if DECODING:
        sequence, first = tl.program_id(0), 0
    else:
        # Late queries have the most keys, so they start first.
        tile = tl.num_programs(0) - 1 - tl.program_id(0)
        sequence = _find_sequence(STARTS, sequences, tile, BQ)
        first = (tile - sequence - tl.load(STARTS + sequence) // BQ) * BQ
    start = tl.load(STARTS + sequence)
    queries, keys = tl.load(STARTS + sequence + 1) - start, tl.load(KEY_COUNTS + sequence)
    end = tl.minimum(keys, keys - queries + first + BQ)
    if first >= queries or (PARTS is not None and tl.program_id(2) * SEGMENT >= end):
        return

    query, head = first + m // GROUP, kv_head * GROUP + m % GROUP
    live, position = (m < BQ * GROUP) & (query < queries), keys - queries + query
    row = (start + query).to(tl.int64) * HEADS + head
    q = tl.load(Q + row[:, None] * D + d[None, :], live[:, None], 0.0)
    n = tl.arange(0, TILE)
    within = kv_head * HEAD_STEP + n[:, None] * KEY_STEP + d[None, :]
    if PAGE is None:
        first_key = tl.load(KEYS + sequence).to(tl.int64)

    top, total, acc = tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for segment in range(tl.program_id(2), tl.cdiv(end, SEGMENT), tl.num_programs(2)):
        part_top = tl.full((BM,), NO_SCORE, tl.float32)
        sums, part = tl.zeros((BM, 16), tl.float32), tl.zeros((BM, D), tl.float32)
        for key in range(segment * SEGMENT, tl.minimum(end, (segment + 1) * SEGMENT), TILE):
            if PAGE is None:
                base = (first_key + key) * KEY_STEP
            else:
                page = tl.load(KEYS + sequence.to(tl.int64) * table_width + key // PAGE).to(tl.int64)
                base = page * PAGE_STEP + key % PAGE * KEY_STEP
            present = (n < end - key)[:, None]
            scores = tl.dot(q, tl.load(K + base + within, present, 0.0).T)
            scores = tl.where(n[None, :] <= (position - key)[:, None], scores, -float("inf"))
            new_top = tl.maximum(part_top, tl.max(scores, 1) * scale)
            p = tl.exp2(tl.fma(scores, scale, -new_top[:, None])).to(tl.bfloat16)
            shrink, part_top = tl.exp2(part_top - new_top)[:, None], new_top
            sums = tl.dot(p, tl.full((TILE, 16), 1, tl.bfloat16), sums * shrink)
            part = tl.dot(p, tl.load(V + base + within, present, 0.0), part * shrink)
        if PARTS is None:
            top, total, acc = _merge(top, total, acc, part_top, tl.max(sums, 1), part)
        else:
            at = row * segments + segment
            tl.store(PARTS + at[:, None] * D + d[None, :], part, live[:, None])
            tl.store(PART_SUMS + 2 * at, part_top, live)
            tl.store(PART_SUMS + 2 * at + 1, tl.max(sums, 1), live)

    if PARTS is None:
        tl.store(OUT + row[:, None] * D + d[None, :], _normalize(total, acc), live[:, None])
        if LSE is not None:
            tl.store(
                LSE + head.to(tl.int64) * tokens + start + query, (top + tl.log2(total)) * 0.6931471805599453, live
            )


@triton.jit(do_not_specialize=["segments"])
def _merge_parts(
    PARTS: tl.tensor, PART_SUMS: tl.tensor, OUT: tl.tensor, STARTS: tl.tensor, KEY_COUNTS: tl.tensor, segments: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.program_id(0)
    start = tl.load(STARTS + sequence)
    if tl.load(STARTS + sequence + 1) == start:
        return
    BM: tl.constexpr = next_power_of_2(GROUP)
    m, d = tl.arange(0, BM), tl.arange(0, D)
    row = start.to(tl.int64) * HEADS + tl.program_id(1) * GROUP + tl.minimum(m, GROUP - 1)
    top, total, acc = tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for segment in range(tl.cdiv(tl.load(KEY_COUNTS + sequence), SEGMENT)):
        at = row * segments + segment
        part = tl.load(PARTS + at[:, None] * D + d[None, :])
        top, total, acc = _merge(top, total, acc, tl.load(PART_SUMS + 2 * at), tl.load(PART_SUMS + 2 * at + 1), part)
    tl.store(OUT + row[:, None] * D + d[None, :], _normalize(total, acc))


def attention(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None = None
) -> None:
    """Writes `out`, and the log of each softmax's sum to `lse` of [heads, tokens] for the backward pass."""
    (tokens, heads, size), kv_heads, count = q.shape, k.shape[-2], len(sequences.key_counts)
    group, decoding = heads // kv_heads, sequences.longest_query == 1
    settings = launch.attention(decoding, group, size, q.device)
    tiles = count if decoding else tokens // (settings["BM"] // group) + count

    page, width, segments, splits, parts, sums = None, 0, 0, 1, None, None
    if sequences.paged:
        page, width = k.shape[1], sequences.keys.stride(0)
        segments = triton.cdiv(sequences.keys.shape[1] * page, SEGMENT.value)
        splits = min(segments, launch.attention_splits(count, kv_heads)) if decoding else 1
    if splits > 1:
        parts = q.new_empty(tokens, heads, segments, size, dtype=torch.float32)
        sums = q.new_empty(tokens, heads, segments, 2, dtype=torch.float32)
    _attend[(tiles, kv_heads, splits)](
        q, k, v, out, lse, parts, sums, sequences.query_starts, sequences.key_counts, sequences.keys,
        scale * math.log2(math.e), count, tokens, width, segments, page, k.stride(0), k.stride(-3), k.stride(-2),
        heads, group, size, decoding, enable_fp_fusion=False, **settings,
    )  # fmt: skip
    if splits > 1:
        _merge_parts[(count, kv_heads)](
            parts, sums, out, sequences.query_starts, sequences.key_counts, segments, heads, group, size,
            enable_fp_fusion=False,
        )  # fmt: skip


@triton.jit
def _write_cache(
    K: tl.tensor, V: tl.tensor, K_CACHE: tl.tensor, V_CACHE: tl.tensor, SLOTS: tl.tensor,
    PAGE: tl.constexpr, PAGE_STEP: tl.constexpr, KEY_STEP: tl.constexpr, HEAD_STEP: tl.constexpr,
    HEADS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(SLOTS + token).to(tl.int64)
    head, d = tl.arange(0, next_power_of_2(HEADS))[:, None], tl.arange(0, D)[None, :]
    source, live = (token * HEADS + head) * D + d, (head < HEADS) & (slot >= 0)
    target = slot // PAGE * PAGE_STEP + slot % PAGE * KEY_STEP + head * HEAD_STEP + d
    tl.store(K_CACHE + target, tl.load(K + source, live), live)
    tl.store(V_CACHE + target, tl.load(V + source, live), live)


def write_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    _write_cache[(len(slots),)](k, v, k_cache, v_cache, slots, k_cache.shape[1], *k_cache.stride()[:3], *k.shape[1:])
