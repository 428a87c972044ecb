"""The prefill kernel for Hopper and BF16 keys. It matches the portable one bit for bit.

The kernel is persistent and warp-specialized. One warp takes jobs and copies their tiles into a ring buffer in shared
memory. Two warpgroups each run 64 queries of one head against those tiles, so that one's softmax overlaps the other's
matmuls.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ....operands import KvCache
from ....sequences import Sequences
from ... import launch
from ...overlap import wait_for_inputs
from .. import settings
from ..softmax import LN_2, NO_SCORE, TILE, find_sequence, first_key, merge, normalize
from ..walk import Keys, describe_keys
from .common import HEAD_SIZE, TILE_LAYOUT, Pending, Shared, Source, barrier

ROWS = gl.constexpr(64)
SCORES, VALUES, SUMS = (
    gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, n, 16])) for n in (TILE.value, HEAD_SIZE.value, 8)
)
TILE_BYTES = gl.constexpr(2 * TILE.value * HEAD_SIZE.value)
STAGES = gl.constexpr(5)


class Batch(NamedTuple):
    """The batch as the kernel sees it: query starts, key counts, cumulative job counts and the number of sequences."""

    STARTS: Any
    KEY_COUNTS: Any
    JOB_ENDS: Any
    sequences: Any


class Ring(NamedTuple):
    """The ring buffer in shared memory. A stage holds a job's number and queries, or a tile each of keys and values.

    A stage's `full` barrier signals that it has been written, and its `empty` barrier that both warpgroups have read
    it.
    """

    first: Any
    second: Any
    job: Any
    full: Any
    empty: Any


@gluon.jit
def _job(batch: Batch, job: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """Returns a job's sequence, KV head, first token, query and key counts, first unit and number of key tiles.

    A unit is 64 queries of one head, and a job has one unit for each warpgroup.
    """
    each = gl.load(batch.JOB_ENDS + batch.sequences - 1)
    kv_head, own = job // each, each - 1 - job % each  # late queries take longest, so they start first
    sequence = find_sequence(batch.JOB_ENDS, batch.sequences, own)
    start, length = gl.load(batch.STARTS + sequence), gl.load(batch.KEY_COUNTS + sequence)
    queries = gl.load(batch.STARTS + sequence + 1) - start
    unit = 2 * (own - gl.load(batch.JOB_ENDS + sequence - 1, sequence > 0, 0))
    end = gl.minimum(length, length - queries + ((unit + 1) // GROUP + 1) * ROWS)
    return sequence, kv_head, start, queries, length, unit, (gl.maximum(end, 1) + TILE - 1) // TILE


@gluon.jit
def _wait(barriers: Shared, step: gl.tensor, PHASE: gl.constexpr) -> gl.tensor:
    """Waits on the barrier of this step's stage, and returns the stage."""
    stage = (step.to(gl.uint32) % STAGES).to(gl.int32)
    mbarrier.wait(barriers.index(stage), (step.to(gl.uint32) // STAGES & 1 ^ PHASE).to(gl.int32))
    return stage


@gluon.jit
def _copy_last_values(target: Shared, V: gl.tensor, count: gl.tensor, STEP: gl.constexpr) -> None:
    """Copies a partial tile of values with a mask. Memory past its end may hold NaN, and 0 * NaN is still NaN."""
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [1, 1], [1, 0])
    n = gl.arange(0, TILE, gl.SliceLayout(1, COPY))[:, None]
    at = n * STEP + gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, COPY))[None, :]
    async_copy.async_copy_global_to_shared(target, V + at, n < count)
    async_copy.commit_group()
    async_copy.wait_group(0)
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def _copy_tile(
    ring: Ring, step: gl.tensor, K: Source, V: Source, keys: Keys, TABLE: gl.tensor, kv_head: gl.tensor,
    key: gl.tensor, length: gl.tensor,
) -> None:  # fmt: skip
    if keys.PAGE == 0:
        row = gl.load(TABLE) + key
    else:
        row = gl.load(TABLE + key // keys.PAGE) * (keys.PAGE_STEP // keys.KEY_STEP) + key % keys.PAGE
    offset = kv_head.to(gl.int64) * keys.HEAD_STEP
    row, column = row + (offset // keys.KEY_STEP).to(gl.int32), (offset % keys.KEY_STEP).to(gl.int32)
    stage = _wait(ring.empty, step, 1)
    if key + TILE <= length:
        mbarrier.expect(ring.full.index(stage), 2 * TILE_BYTES)
        tma.async_copy_global_to_shared(V, [row, column], ring.full.index(stage), ring.second.index(stage))
    else:
        first = keys.V + gl.multiple_of(row.to(gl.int64) * keys.KEY_STEP + column, 8)
        _copy_last_values(ring.second.index(stage), first, length - key, keys.KEY_STEP)
        mbarrier.expect(ring.full.index(stage), TILE_BYTES)
    tma.async_copy_global_to_shared(K, [row, column], ring.full.index(stage), ring.first.index(stage))


@gluon.jit
def _announce(ring: Ring, step: gl.tensor, job: gl.tensor) -> gl.tensor:
    stage = _wait(ring.empty, step, 1)
    ring.job.index(stage).store(gl.full((1,), job, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    barrier()
    return stage


@gluon.jit
def _copy(
    batch: Batch, ring: Ring, Q: Source, K: Source, V: Source, keys: Keys, table_width: int, TAKEN: gl.tensor,
    HEADS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """The producer warp: it takes jobs and fills the ring buffer, and signals the end with job -1."""
    job, jobs, step = gl.program_id(0), gl.load(batch.JOB_ENDS + batch.sequences - 1) * (HEADS // GROUP), 0
    while job < jobs:
        sequence, kv_head, start, _, length, unit, tiles = _job(batch, job, GROUP)
        stage = _announce(ring, step, job)
        mbarrier.expect(ring.full.index(stage), 2 * TILE_BYTES)
        for own in gl.static_range(2):
            at = [start + (unit + own) // GROUP * ROWS, (kv_head * GROUP + (unit + own) % GROUP) * HEAD_SIZE]
            tma.async_copy_global_to_shared(Q, at, ring.full.index(stage), ring[own].index(stage))
        TABLE = keys.TABLE + sequence.to(gl.int64) * table_width
        for tile in range(tiles):
            _copy_tile(ring, step + 1 + tile, K, V, keys, TABLE, kv_head, tile * TILE, length)
        taken = gl.atomic_add(TAKEN, 1, sem="relaxed")
        gl.store(TAKEN, 0, taken == jobs - 1)  # each job adds 1, so the last resets it for the next layer
        job, step = gl.num_programs(0) + taken, step + 1 + tiles
    mbarrier.arrive(ring.full.index(_announce(ring, step, -1)))


@gluon.jit
def _rows(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT), assert_trivial=True)


@gluon.jit
def _start_scores(q: gl.tensor, keys: Shared) -> Pending:
    zeros = gl.zeros((ROWS, TILE), gl.float32, SCORES)
    return hopper.warpgroup_mma(q, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _start_values(p: gl.tensor, values: Shared, ones: Shared, sums: gl.tensor, part: gl.tensor) -> gl.tuple:
    part = hopper.warpgroup_mma(gl.convert_layout(p, gl.DotOperandLayout(0, VALUES, 2)), values, part, is_async=True)
    p = gl.convert_layout(p, gl.DotOperandLayout(0, SUMS, 2))
    return hopper.warpgroup_mma(p, ones.permute((1, 0)), sums, is_async=True), part


@gluon.jit
def _mask(scores: gl.tensor, visible: gl.tensor) -> gl.tuple:
    """Returns the causally masked scores and their row maxima. The first query sees the tile's keys 0 to `visible`."""
    if visible < TILE - 1:
        m, n = gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)), gl.arange(0, TILE, gl.SliceLayout(0, SCORES))
        # Only bits 1 and 2 of a column depend on the thread, so the left side is a constant and needs no register.
        scores = gl.where((n & ~6)[None, :] <= (m + visible)[:, None] - (n & 6)[None, :], scores, -float("inf"))
    # Taking the maximum in two steps turns one long dependency chain into several short ones.
    return scores, _rows(gl.max(gl.max(scores.reshape((ROWS, 4, TILE // 4)), 1), 1), SCORES)


@gluon.jit
def _weights(scores: gl.tensor, scale: float, top: gl.tensor) -> gl.tensor:
    return gl.exp2(gl.fma(scores, scale, -top[:, None])).to(gl.bfloat16)


@gluon.jit
def _merged(top: gl.tensor, total: gl.tensor, stash: Shared, segment: gl.tensor, new: gl.tuple) -> gl.tuple:
    """Merges a segment into the earlier ones, whose weighted values are kept in shared memory."""
    acc = gl.where(segment > 0, stash.load(VALUES), 0.0)
    return merge(top, total, acc, _rows(new[0], VALUES), _rows(gl.max(new[1], 1), VALUES), new[2])


@gluon.jit
def _walk(
    q: gl.tensor, ring: Ring, ones: Shared, stash: Shared, step: gl.tensor, tiles: gl.tensor, position: gl.tensor,
    scale: float,
) -> gl.tuple:  # fmt: skip
    """Computes what `walk.walk` does. Each tile's scores overlap with the previous tile's matmul with the values."""
    top = gl.full((ROWS,), NO_SCORE, gl.float32, gl.SliceLayout(1, VALUES))
    total, sums = gl.zeros_like(top), gl.zeros((ROWS, 8), gl.float32, SUMS)
    part, segment, boundary = gl.zeros((ROWS, HEAD_SIZE), gl.float32, VALUES), 0, first_key(1) // TILE
    before = _wait(ring.full, step + 1, 0)
    scores, largest = _mask(hopper.warpgroup_mma_wait(0, deps=[_start_scores(q, ring.first.index(before))]), position)
    # The queries' stage is released only now, because only a finished matmul proves that they have been read from it.
    barrier()
    mbarrier.arrive(ring.empty.index(step % STAGES))
    barrier()
    part_top = gl.maximum(largest * scale, NO_SCORE)
    p = _weights(scores, scale, part_top)
    for tile in range(1, tiles):
        stage = _wait(ring.full, step + 1 + tile, 0)
        pending = _start_scores(q, ring.first.index(stage))
        pending_sums, pending_part = _start_values(p, ring.second.index(before), ones, sums, part)
        scores, largest = _mask(hopper.warpgroup_mma_wait(2, deps=[pending]), position - tile * TILE)
        # Without the next two lines, the compilers would move the wait below ahead of the maximum.
        largest = gl.inline_asm_elementwise("", "=f,0", [largest], gl.float32, is_pure=False, pack=1)
        _wait(ring.full, step + 1 + tile, 0)
        sums, part, p = hopper.warpgroup_mma_wait(0, deps=[pending_sums, pending_part, p])
        kept = 1.0
        if tile == boundary:
            top, total, acc = _merged(top, total, stash, segment, (part_top, sums, part))
            stash.store(acc)
            part_top, kept, segment = gl.full_like(part_top, NO_SCORE), 0.0, segment + 1
            boundary = first_key(segment + 1) // TILE
        barrier()
        mbarrier.arrive(ring.empty.index(before))
        new_top = gl.maximum(part_top, largest * scale)
        shrink, part_top, before = gl.exp2(part_top - new_top) * kept, new_top, stage
        p = _weights(scores, scale, new_top)
        sums, part = sums * _rows(shrink, SUMS)[:, None], part * _rows(shrink, VALUES)[:, None]
    pending_sums, pending_part = _start_values(p, ring.second.index(before), ones, sums, part)
    sums, part, p = hopper.warpgroup_mma_wait(0, deps=[pending_sums, pending_part, p])
    barrier()
    mbarrier.arrive(ring.empty.index(before))
    return _merged(top, total, stash, segment, (part_top, sums, part))


@gluon.jit
def _next_job(ring: Ring, step: gl.tensor) -> gl.tensor:
    return gl.max(ring.job.index(_wait(ring.full, step, 0)).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _attend(
    batch: Batch, ring: Ring, ones: Shared, stash: Shared, OUT: gl.tensor, LSE: gl.tensor, scale: float, tokens: int,
    HEADS: gl.constexpr, GROUP: gl.constexpr, OWN: gl.constexpr,
) -> None:  # fmt: skip
    """A consumer warpgroup: it computes and stores its unit of each job until it receives job -1."""
    step = 0
    job = _next_job(ring, step)
    while job >= 0:
        q = ring[OWN].index(step % STAGES).load(gl.DotOperandLayout(0, SCORES, 2))
        _, kv_head, start, queries, length, unit, tiles = _job(batch, job, GROUP)
        first, head = (unit + OWN) // GROUP * ROWS, kv_head * GROUP + (unit + OWN) % GROUP
        top, total, acc = _walk(q, ring, ones, stash, step, tiles, length - queries + first, scale)
        m, d = gl.arange(0, ROWS, gl.SliceLayout(1, VALUES)), gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, VALUES))
        token, live, at = (start + first).to(gl.int64), m < queries - first, m[:, None] * HEADS * HEAD_SIZE + d[None, :]
        gl.store(OUT + (token * HEADS + head) * HEAD_SIZE + at, normalize(total, acc), live[:, None])
        if LSE is not None:
            gl.store(LSE + head.to(gl.int64) * tokens + token + m, (top + gl.log2(total)) * LN_2, live)
        step += 1 + tiles
        job = _next_job(ring, step)


@gluon.jit(do_not_specialize=["tokens", "table_width", "sequences"])
def _hopper_prefill(
    Q: Source, K: Source, V: Source, keys: Keys, OUT: gl.tensor, LSE: gl.tensor, STARTS: gl.tensor,
    KEY_COUNTS: gl.tensor, JOB_ENDS: gl.tensor, TAKEN: gl.tensor, scale: float, tokens: int, table_width: int,
    sequences: int, HEADS: gl.constexpr, GROUP: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    tiles = [gl.allocate_shared_memory(gl.bfloat16, (STAGES, TILE, HEAD_SIZE), TILE_LAYOUT) for _ in (0, 1)]
    jobs = gl.allocate_shared_memory(gl.int32, (STAGES, 1), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    barriers = [gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()) for _ in (0, 1)]
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers[0].index(stage), count=1)
        mbarrier.init(barriers[1].index(stage), count=2)
    all_ones = gl.full((8, TILE), 1, gl.bfloat16, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    ones = gl.allocate_shared_memory(gl.bfloat16, (8, TILE), TILE_LAYOUT, all_ones)
    STASH: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    stashes = [gl.allocate_shared_memory(gl.float32, (ROWS, HEAD_SIZE), STASH) for _ in (0, 1)]
    hopper.fence_async_shared()
    wait_for_inputs(OVERLAP)
    batch = Batch(STARTS, KEY_COUNTS, JOB_ENDS, sequences)
    ring = Ring(tiles[0], tiles[1], jobs, barriers[0], barriers[1])
    gl.warp_specialize(
        [
            (_attend, (batch, ring, ones, stashes[0], OUT, LSE, scale, tokens, HEADS, GROUP, 0)),
            (_attend, (batch, ring, ones, stashes[1], OUT, LSE, scale, tokens, HEADS, GROUP, 1)),
            (_copy, (batch, ring, Q, K, V, keys, table_width, TAKEN, HEADS, GROUP)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


def _as_rows(x: Tensor, step: int) -> TensorDescriptor:
    """Returns a TMA descriptor that views all the memory that x spans as rows of `step` elements."""
    rows = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) // step + 1
    return TensorDescriptor(x, [rows, step], [step, 1], [TILE.value, HEAD_SIZE.value], TILE_LAYOUT.value)


def prefill(q: Tensor, cache: KvCache, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None) -> None:
    """Does what the portable `prefill` does, without a window or sinks. The cache must satisfy `can_prefill`."""
    (tokens, heads, _), step = q.shape, cache.keys.stride(-3)
    group, taken = heads // cache.keys.shape[-2], sequences.once("taken", lambda: sequences.keys.new_zeros(1))
    _hopper_prefill[(settings.sm_count(q.device),)](
        _as_rows(q, heads * HEAD_SIZE.value), _as_rows(cache.keys, step), _as_rows(cache.values, step),
        describe_keys(cache, sequences), out, lse, sequences.query_starts, sequences.key_counts,
        sequences.tile_ends(ROWS.value, group, 2), taken, scale, tokens, sequences.keys.stride(0),
        len(sequences.key_counts), heads, group, enable_fp_fusion=False, **launch.overlap(q.device),
    )  # fmt: skip
