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

from ..operands import KvCache
from ..sequences import KEY_TILE, Sequences
from . import launch
from .overlap import wait_for_inputs
from .sizes import next_power_of_2

TILE = tl.constexpr(KEY_TILE)
SHORT, SHORT_SEGMENTS, LONG = tl.constexpr(512), tl.constexpr(8), tl.constexpr(1024)
"""The sizes of segments. The first few are short, so that a short sequence still spreads over several programs."""
NO_SCORE = tl.constexpr(-1e30)
_ALL_SEGMENTS = 1 << 20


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
def _inside(live: tl.tensor, d: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """The mask of some rows of heads, whose size is padded to a power of two."""
    return live[:, None] if d.shape[0] == D else live[:, None] & (d < D)[None, :]


@triton.jit
def _first_key(segment: tl.tensor) -> tl.tensor:
    return tl.maximum(segment - SHORT_SEGMENTS, 0) * (LONG - SHORT) + segment * SHORT


@triton.jit
def _segments(keys: tl.tensor) -> tl.tensor:
    EARLY: tl.constexpr = SHORT * SHORT_SEGMENTS
    return tl.cdiv(tl.minimum(keys, EARLY), SHORT) + tl.cdiv(tl.maximum(keys - EARLY, 0), LONG)


@triton.jit
def _parts(keys: tl.tensor, lead: int) -> tl.tensor:
    """Into how many parts a decoding sequence is split: its first `lead` segments, and each further one."""
    return tl.maximum(_segments(keys) - lead, 0) + 1


@triton.jit
def _walk(
    q: tl.tensor, position: tl.tensor, first_position: tl.tensor, K: tl.tensor, V: tl.tensor, KEYS: tl.tensor,
    first_segment: tl.tensor, end: tl.tensor, scale: float,
    PAGE: tl.constexpr, PAGE_STEP: tl.constexpr, KEY_STEP: tl.constexpr, D: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The merged softmax of one key head's segments, up to key `end`. KEYS is the sequence's row of its table.

    Tiles that end before `first_position`, the earliest query's, need no causal mask.
    """
    BM: tl.constexpr = q.shape[0]
    n, d = tl.arange(0, TILE), tl.arange(0, q.shape[1])
    within = n[:, None] * KEY_STEP + d[None, :]
    if PAGE is None:
        first_row = tl.load(KEYS).to(tl.int64)
    top, total, acc = tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros(q.shape, tl.float32)
    for segment in range(first_segment, _segments(end)):
        part_top = tl.full((BM,), NO_SCORE, tl.float32)
        sums, part = tl.zeros((BM, 16), tl.float32), tl.zeros(q.shape, tl.float32)
        for key in range(_first_key(segment), tl.minimum(end, _first_key(segment + 1)), TILE):
            if PAGE is None:
                base = (first_row + key) * KEY_STEP
            else:
                base = tl.load(KEYS + key // PAGE).to(tl.int64) * PAGE_STEP + key % PAGE * KEY_STEP
            present = _inside(n < end - key, d, D)
            scores = tl.dot(q, tl.load(K + base + within, present, 0.0).T)
            if first_position is None or key + TILE > first_position + 1:
                scores = tl.where(n[None, :] <= (position - key)[:, None], scores, -float("inf"))
            new_top = tl.maximum(part_top, tl.max(scores, 1) * scale)
            p = tl.exp2(tl.fma(scores, scale, -new_top[:, None])).to(tl.bfloat16)
            shrink, part_top = tl.exp2(part_top - new_top)[:, None], new_top
            sums = tl.dot(p, tl.full((TILE, 16), 1, tl.bfloat16), sums * shrink)
            part = tl.dot(p, tl.load(V + base + within, present, 0.0), part * shrink)
        top, total, acc = _merge(top, total, acc, part_top, tl.max(sums, 1), part)
    return top, total, acc


@triton.jit
def _store(
    OUT: tl.tensor, LSE: tl.tensor, top: tl.tensor, total: tl.tensor, acc: tl.tensor, token: tl.tensor,
    head: tl.tensor, live: tl.tensor, tokens: int, HEADS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    d, row = tl.arange(0, acc.shape[1]), token.to(tl.int64) * HEADS + head
    tl.store(OUT + row[:, None] * D + d[None, :], _normalize(total, acc), _inside(live, d, D))
    if LSE is not None:
        tl.store(LSE + head.to(tl.int64) * tokens + token, (top + tl.log2(total)) * 0.6931471805599453, live)


@triton.jit(do_not_specialize=["tokens", "table_width", "most_parts", "lead"])
def _decode(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, LSE: tl.tensor, STARTS: tl.tensor, KEY_COUNTS: tl.tensor,
    KEYS: tl.tensor, scale: float, tokens: int, table_width: int,
    PAGE: tl.constexpr, PAGE_STEP: tl.constexpr, KEY_STEP: tl.constexpr, HEAD_STEP: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    PARTS: tl.tensor, PART_SUMS: tl.tensor, most_parts: int, lead: int, BM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The sequences that have one query. One that has several parts is left to `_merge_parts`."""
    wait_for_inputs(OVERLAP)
    sequence, kv_head, m, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BM), tl.arange(0, WIDTH)
    token, keys = tl.load(STARTS + sequence), tl.load(KEY_COUNTS + sequence)
    parts = _parts(keys, lead)
    if (tl.load(STARTS + sequence + 1) - token != 1) | (tl.program_id(2) >= parts):
        return
    head, live, position = kv_head * GROUP + m, m < GROUP, tl.zeros_like(m) + keys - 1
    q = tl.load(Q + (token.to(tl.int64) * HEADS + head)[:, None] * D + d[None, :], _inside(live, d, D), 0.0)
    for part in tl.range(tl.program_id(2), parts, tl.num_programs(2), disable_licm=True):
        first, end = (lead + part - 1) * tl.minimum(part, 1), tl.minimum(keys, _first_key(lead + part))
        top, total, acc = _walk(
            q, position, None, K + kv_head * HEAD_STEP, V + kv_head * HEAD_STEP, KEYS + sequence * table_width,
            first, end, scale, PAGE, PAGE_STEP, KEY_STEP, D,
        )  # fmt: skip
        if parts == 1:
            _store(OUT, LSE, top, total, acc, token, head, live, tokens, HEADS, D)
        elif PARTS is not None:
            at = (sequence * HEADS + head) * most_parts + part
            tl.store(PARTS + at[:, None] * D + d[None, :], acc, _inside(live, d, D))
            tl.store(PART_SUMS + 2 * at, top, live)
            tl.store(PART_SUMS + 2 * at + 1, total, live)


@triton.jit(do_not_specialize=["most_parts", "lead"])
def _merge_parts(
    PARTS: tl.tensor, PART_SUMS: tl.tensor, OUT: tl.tensor, STARTS: tl.tensor, KEY_COUNTS: tl.tensor,
    most_parts: int, lead: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    sequence = tl.program_id(0).to(tl.int64)
    token, parts = tl.load(STARTS + sequence), _parts(tl.load(KEY_COUNTS + sequence), lead)
    if (tl.load(STARTS + sequence + 1) - token != 1) | (parts == 1):
        return
    BM: tl.constexpr = next_power_of_2(GROUP)
    m, d = tl.arange(0, BM), tl.arange(0, WIDTH)
    head = tl.program_id(1) * GROUP + m
    top, total = tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, WIDTH), tl.float32)
    # Four parts' loads are in flight at once. An empty part changes nothing, as in a tile of queries.
    for first in range(0, parts, 4):
        for ahead in tl.static_range(4):
            at, live = (sequence * HEADS + head) * most_parts + first + ahead, (m < GROUP) & (first + ahead < parts)
            part_top = tl.load(PART_SUMS + 2 * at, live, NO_SCORE)
            part_total = tl.load(PART_SUMS + 2 * at + 1, live, 0.0)
            part = tl.load(PARTS + at[:, None] * D + d[None, :], _inside(live, d, D), 0.0)
            top, total, acc = _merge(top, total, acc, part_top, part_total, part)
    _store(OUT, None, top, total, acc, token, head, m < GROUP, 0, HEADS, D)


@triton.jit
def _find_sequence(TILE_ENDS: tl.tensor, sequences: int, tile: tl.tensor) -> tl.tensor:
    low, high = tl.zeros_like(tile), tl.zeros_like(tile) + sequences - 1
    while low < high:
        middle = (low + high) // 2
        beyond = tl.load(TILE_ENDS + middle) <= tile
        low, high = tl.where(beyond, middle + 1, low), tl.where(beyond, high, middle)
    return low


@triton.jit(do_not_specialize=["tokens", "table_width", "sequences"])
def _prefill(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, LSE: tl.tensor, STARTS: tl.tensor, KEY_COUNTS: tl.tensor,
    KEYS: tl.tensor, scale: float, tokens: int, table_width: int,
    PAGE: tl.constexpr, PAGE_STEP: tl.constexpr, KEY_STEP: tl.constexpr, HEAD_STEP: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    TILE_ENDS: tl.tensor, sequences: int, BM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The sequences that have tiles. Only the GPU knows their number, so a program may have to take several."""
    wait_for_inputs(OVERLAP)
    BQ: tl.constexpr = BM // GROUP
    kv_head, tiles = tl.program_id(1), tl.load(TILE_ENDS + sequences - 1)
    for turn in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        tile, m, d = tiles - 1 - turn, tl.arange(0, BM), tl.arange(0, WIDTH)  # late queries take longest, so go first
        sequence = _find_sequence(TILE_ENDS, sequences, tile).to(tl.int64)
        start, keys = tl.load(STARTS + sequence), tl.load(KEY_COUNTS + sequence)
        queries = tl.load(STARTS + sequence + 1) - start
        first = (tile - tl.load(TILE_ENDS + sequence) + tl.cdiv(queries, BQ)) * BQ
        query, head, cached = first + m // GROUP, kv_head * GROUP + m % GROUP, keys - queries
        live, row = (m < BQ * GROUP) & (query < queries), (start + query).to(tl.int64) * HEADS + head
        q = tl.load(Q + row[:, None] * D + d[None, :], _inside(live, d, D), 0.0)
        top, total, acc = _walk(
            q, cached + query, cached + first, K + kv_head * HEAD_STEP, V + kv_head * HEAD_STEP,
            KEYS + sequence * table_width, 0, tl.minimum(keys, cached + first + BQ), scale,
            PAGE, PAGE_STEP, KEY_STEP, D,
        )  # fmt: skip
        _store(OUT, LSE, top, total, acc, start + query, head, live, tokens, HEADS, D)


def attention(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None = None
) -> None:
    """Writes `out`, and the log of each softmax's sum to `lse` of [heads, tokens] for the backward pass.

    With a paged cache the launches depend on no length, but for whether every sequence has one query. So a CUDA
    graph serves any mix of decoding and prefill.
    """
    (tokens, heads, size), kv_heads, count = q.shape, k.shape[-2], len(sequences.key_counts)
    group, decodes_only, page = heads // kv_heads, sequences.longest_query == 1, k.shape[1] if sequences.paged else None
    lengths = sequences.query_starts, sequences.key_counts
    shape = heads, group, size, max(16, next_power_of_2(size))
    arguments = (
        q, k, v, out, lse, *lengths, sequences.keys, scale * math.log2(math.e), tokens, sequences.keys.stride(0),
        page, k.stride(0), k.stride(-3), k.stride(-2), *shape,
    )  # fmt: skip
    common = {"enable_fp_fusion": False, **launch.overlap(q.device)}
    if not decodes_only:
        settings = launch.prefill(group, size, sequences.paged, q.device)
        queries = settings["BM"] // group
        ends = sequences.tile_ends(queries, 2 if page else 1)
        # A graph is captured for many more sequences than it usually gets.
        programs = tokens // queries + (min(count, 16) if page else count)
        _prefill[(programs, kv_heads)](*arguments, ends, count, **settings, **common)
    if not (decodes_only or page):
        return

    (splits, lead), longest = launch.decode_splits(count * kv_heads), sequences.keys.shape[1] * page if page else 0
    early = min(longest, SHORT.value * SHORT_SEGMENTS.value)
    most_parts = triton.cdiv(early, SHORT.value) + triton.cdiv(longest - early, LONG.value) - lead + 1
    settings = launch.decode(count * kv_heads, group, size, q.device) | common
    if min(splits, most_parts) <= 1:
        _decode[(count, kv_heads)](*arguments, None, None, 1, _ALL_SEGMENTS, **settings)
        return
    parts, sums = (q.new_empty(count, heads, most_parts, width, dtype=torch.float32) for width in (size, 2))
    _decode[(count, kv_heads, min(splits, most_parts))](*arguments, parts, sums, most_parts, lead, **settings)
    _merge_parts[(count, kv_heads)](parts, sums, out, *lengths, most_parts, lead, *shape, **common)


def paged_attention(q: Tensor, cache: KvCache, sequences: Sequences, scale: float, out: Tensor) -> None:
    attention(q, cache.keys, cache.values, sequences, scale, out)
