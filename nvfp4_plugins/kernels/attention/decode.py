"""Attention for sequences with one query (split-KV). Programs take the parts of a `decode_plan` until none is left."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...operands import KvCache
from ...sequences import Sequences
from .. import launch
from ..overlap import wait_for_inputs
from ..sizes import next_power_of_2
from . import settings
from .decode_plan import Plan, make_plan, most_segments, read_part
from .softmax import NO_SCORE, merge
from .walk import Keys, describe_keys, inside, store_result, walk


@triton.jit(do_not_specialize=["table_width"])
def _decode(
    Q: tl.tensor, keys: Keys, OUT: tl.tensor, SCRATCH: tl.tensor, SUMS: tl.tensor, PARTS: tl.tensor,
    COUNTERS: tl.tensor, scale: float, table_width: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr,
    SINKS: tl.tensor, WINDOW: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    KV_HEADS: tl.constexpr = HEADS // GROUP
    job, jobs = tl.program_id(0), tl.load(COUNTERS) * KV_HEADS
    sequence, token, segment, end, slot = read_part(PARTS, job // KV_HEADS)
    while job < jobs:
        m, d = tl.arange(0, BM), tl.arange(0, WIDTH)
        head, live, position = job % KV_HEADS * GROUP + m, m < GROUP, tl.zeros_like(m) + end - 1
        q = tl.load(Q + (token.to(tl.int64) * HEADS + head)[:, None] * D + d[None, :], inside(live, d, D), 0.0)
        top, total, acc = walk(
            q, position, None, keys, sequence * table_width, job % KV_HEADS, segment, end, scale, D, WINDOW
        )
        if slot < 0:
            store_result(OUT, None, SINKS, top, total, acc, token, head, live, 0, HEADS, D)
        else:
            at = slot * HEADS + head
            tl.store(SCRATCH + at[:, None] * D + d[None, :], acc, inside(live, d, D))
            tl.store(SUMS + 2 * at, top, live)
            tl.store(SUMS + 2 * at + 1, total, live)
        job = jobs
        if jobs > tl.num_programs(0):
            job = tl.num_programs(0) + tl.atomic_add(COUNTERS + 1, 1, sem="relaxed")
            sequence, token, segment, end, slot = read_part(PARTS, tl.minimum(job, jobs - 1) // KV_HEADS)


@triton.jit
def merge_parts(
    SCRATCH: tl.tensor, SUMS: tl.tensor, OUT: tl.tensor, STARTS: tl.tensor, SLOTS: tl.tensor, COUNTERS: tl.tensor,
    SINKS: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, BH: tl.constexpr, AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the parts of each split sequence in order, and writes BH of its heads per program to OUT.

    SCRATCH is FP32 [slots, HEADS, D] and holds each part's `acc`. SUMS is [slots, HEADS, 2], with `top` and `total`.
    """
    sequence = tl.program_id(0)
    token, slot, parts = tl.load(STARTS + sequence), tl.load(SLOTS + 2 * sequence), tl.load(SLOTS + 2 * sequence + 1)
    wait_for_inputs(OVERLAP)
    if sequence + tl.program_id(1) == 0:
        tl.store(COUNTERS + 1, 0)  # resets the job counter for the next layer
    if parts == 0:
        return
    head, d = tl.program_id(1) * BH + tl.arange(0, BH), tl.arange(0, WIDTH)
    top, total = tl.full((BH,), NO_SCORE, tl.float32), tl.zeros((BH,), tl.float32)
    acc = tl.zeros((BH, WIDTH), tl.float32)
    # The loads of AHEAD parts are in flight at once. Merging an empty part changes nothing, just as in prefill.
    for first in range(0, parts, AHEAD):
        loaded: tl.tuple = ()
        for ahead in tl.static_range(AHEAD):
            at, live = (slot + first + ahead) * HEADS + head, (head < HEADS) & (first + ahead < parts)
            part_top, part_total = tl.load(SUMS + 2 * at, live, NO_SCORE), tl.load(SUMS + 2 * at + 1, live, 0.0)
            part = tl.load(SCRATCH + at[:, None] * D + d[None, :], inside(live, d, D), 0.0)
            loaded += ((part_top, part_total, part),)
        for ahead in tl.static_range(AHEAD):
            top, total, acc = merge(top, total, acc, *loaded[ahead])
    store_result(OUT, None, SINKS, top, total, acc, token, head, head < HEADS, 0, HEADS, D)


class Decoder(NamedTuple):
    """A kernel that takes `_decode`'s arguments, its settings, and how many of its programs fit on the GPU at once."""

    kernel: Any
    settings: launch.Settings
    programs: int


def _width(size: int) -> int:
    return max(16, next_power_of_2(size))


def decoder(q: Tensor, cache: KvCache, window: int | None = None, sinks: Tensor | None = None) -> Decoder:
    """Returns the portable kernel for a batch with at most len(q) decoding sequences. `q` is [tokens, heads, size]."""
    _, heads, size = q.shape
    tiles = settings.decode(heads // cache.keys.shape[2], size, q.device) | {"WINDOW": window, "SINKS": sinks}
    return Decoder(_decode, {"D": size, "WIDTH": _width(size), **tiles}, 3 * settings.sm_count(q.device))


def plan_for(sequences: Sequences, cache: KvCache, chosen: Decoder) -> Plan:
    """Returns the batch's decode plan, which is computed once for all layers.

    The decode kernels read the plan before they call `wait_for_inputs`, so launch another kernel between this call and
    `decode`.
    """
    _, page, kv_heads, _ = cache.keys.shape
    pool = min(settings.FURTHER_PARTS // kv_heads, len(sequences.key_counts) * (most_segments(sequences, page) - 1))
    if chosen.settings.get("WINDOW"):  # a split would also cover the keys before the window
        pool = 0
    shares = max(1, chosen.programs // kv_heads)
    return sequences.once(("decode", shares, pool), lambda: make_plan(sequences, shares, pool))


def decode(
    q: Tensor, cache: KvCache, sequences: Sequences, chosen: Decoder, plan: Plan, scale: float, out: Tensor
) -> None:
    """Writes attention to `out` for the sequences with one query. `q` and `out` are BF16 [tokens, heads, size].

    `scale` must include the factor log2(e).
    """
    (_, heads, size), kv_heads, count = q.shape, cache.keys.shape[2], len(sequences.key_counts)
    pool, common = len(plan.parts) - count, {"enable_fp_fusion": False, **launch.overlap(q.device)}
    scratch, sums = (q.new_empty(pool + min(count, pool) + 1, heads, n, dtype=torch.float32) for n in (size, 2))
    # If no sequence can be split, each job gets its own program and there is nothing to merge.
    programs = min(chosen.programs, (count + pool) * kv_heads) if pool else count * kv_heads
    chosen.kernel[(programs,)](
        q, describe_keys(cache, sequences), out, scratch, sums, plan.parts, plan.counters, scale,
        sequences.keys.stride(0), heads, heads // kv_heads, **chosen.settings, **common,
    )  # fmt: skip
    if pool:
        merging = settings.merge(count)
        merge_parts[(count, triton.cdiv(heads, merging["BH"]))](
            scratch, sums, out, sequences.query_starts, plan.slots, plan.counters, chosen.settings.get("SINKS"),
            heads, size, _width(size), **merging, **common,
        )  # fmt: skip
