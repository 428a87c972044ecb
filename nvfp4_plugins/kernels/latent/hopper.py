"""The latent attention kernel for Hopper and `attend.HOPPER_SIZES`, in Gluon. It matches `portable` bit for bit.

A job's queries and two tiles of latents fill the shared memory, and each tile serves as both keys and values. Each of
two warpgroups scores half of a tile's keys, and then accumulates half of its channels. One segment's weighted values
fill the registers, so those of the earlier segments are kept in global memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..attention.hopper.common import TILE_LAYOUT, Shared, barrier
from ..attention.softmax import NO_SCORE, TILE, first_key, merge, segments
from ..attention.walk import Keys
from ..launch import Settings
from ..overlap import prefetch, wait_for_inputs
from .jobs import Job, count_jobs, next_job, read_job, row_sums, store_job, tile_at, weigh

SETTINGS: Settings = {"BM": 64, "num_warps": 8}
SCORES, VALUES = (gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, n, 16])) for n in (32, 256))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))


@gluon.jit
def _copy(target: Shared, X: gl.tensor, count: gl.tensor, STEP: gl.constexpr) -> None:
    """Starts to copy rows into shared memory, with zeros from row `count` on."""
    n = gl.arange(0, target.shape[0], gl.SliceLayout(1, COPY))[:, None]
    d = gl.arange(0, target.shape[1], gl.SliceLayout(0, COPY))[None, :]
    async_copy.async_copy_global_to_shared(target, X + (n * STEP + d), n < count)


@gluon.jit
def _fetch(keys: Keys, TABLE: gl.tensor, rings: gl.tuple, key: gl.tensor, end: gl.tensor, AHEAD: gl.constexpr) -> None:
    """Starts to copy a tile. With AHEAD it also prefetches the next into L2, as in decode no other program reads it."""
    if key < end:
        K = tile_at(keys, TABLE, key)
        _copy(rings[0].index(key // TILE % 2), K, end - key, keys.KEY_STEP)
        _copy(rings[1].index(key // TILE % 2), K + rings[0].shape[2], end - key, keys.KEY_STEP)
        if AHEAD and key + TILE < end:
            prefetch(tile_at(keys, TABLE, key + TILE), gl.minimum(end - key - TILE, TILE) * (2 * keys.KEY_STEP))
    async_copy.commit_group()


@gluon.jit
def _rows(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, VALUES), assert_trivial=True)


@gluon.jit
def _segment(
    q: gl.tuple, keys: Keys, TABLE: gl.tensor, rings: gl.tuple, weights: Shared, job: Job, segment: gl.tensor,
    scale: float, HEADS: gl.constexpr, AHEAD: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Returns a segment's softmax state. Each tile is copied while the previous one is used, even across segments."""
    BM: gl.constexpr = q[0].shape[0]
    RANK: gl.constexpr = q[0].shape[1]
    m, n = gl.arange(0, BM, gl.SliceLayout(1, SCORES)), gl.arange(0, TILE, gl.SliceLayout(0, SCORES))
    top = gl.full((BM,), NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
    sums, part = gl.zeros_like(top), gl.zeros((BM, RANK), gl.float32, VALUES)
    for key in range(first_key(segment), gl.minimum(job.end, first_key(segment + 1)), TILE):
        latents, rotated = rings[0].index(key // TILE % 2), rings[1].index(key // TILE % 2)
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        barrier()  # after this the tile has arrived, and no warp still reads the previous one
        scores = gl.zeros((BM, TILE), gl.float32, SCORES)
        scores = hopper.warpgroup_mma(q[0], latents.permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = hopper.warpgroup_mma(q[1], rotated.permute((1, 0)), scores, is_async=True)
        _fetch(keys, TABLE, rings, key + TILE, job.end, AHEAD)
        scores = hopper.warpgroup_mma_wait(0, deps=[scores])
        p, top, shrink = weigh(scores, m, n, job.lead - key * HEADS, top, scale, HEADS)
        weights.store(p)
        part *= _rows(shrink)[:, None]
        hopper.fence_async_shared()
        barrier()
        pending = hopper.warpgroup_mma(weights, latents, part, is_async=True)
        sums = sums * shrink + row_sums(p)
        part = hopper.warpgroup_mma_wait(0, deps=[pending])
    return _rows(top), _rows(sums), part


@gluon.jit(do_not_specialize=["tokens", "table_width", "sequences"])
def attend_latents(
    Q: gl.tensor, keys: Keys, OUT: gl.tensor, LSE: gl.tensor, SCRATCH: gl.tensor, SUMS: gl.tensor, PARTS: gl.tensor,
    COUNTERS: gl.tensor, STARTS: gl.tensor, KEY_COUNTS: gl.tensor, TILE_ENDS: gl.tensor, scale: float, tokens: int,
    table_width: int, sequences: int, HEADS: gl.constexpr, RANK: gl.constexpr, SIZE: gl.constexpr, HELD: gl.tensor,
    BM: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    """Computes what `portable.attend_latents` does.

    HELD is scratch memory, FP32 [programs, BM, RANK]. A thread reads back only what it wrote there itself.
    """
    AHEAD: gl.constexpr = PARTS is not None and keys.KEY_STEP == SIZE
    q = (
        gl.allocate_shared_memory(gl.bfloat16, (BM, RANK), TILE_LAYOUT),
        gl.allocate_shared_memory(gl.bfloat16, (BM, SIZE - RANK), TILE_LAYOUT),
    )
    rings = (
        gl.allocate_shared_memory(gl.bfloat16, (2, TILE, RANK), TILE_LAYOUT),
        gl.allocate_shared_memory(gl.bfloat16, (2, TILE, SIZE - RANK), TILE_LAYOUT),
    )
    weights = gl.allocate_shared_memory(gl.bfloat16, (BM, TILE), TILE_LAYOUT)
    wait_for_inputs(OVERLAP)
    number, jobs = gl.program_id(0), count_jobs(COUNTERS, TILE_ENDS, sequences, HEADS, BM)
    while number < jobs:
        job = read_job(PARTS, STARTS, KEY_COUNTS, TILE_ENDS, sequences, number, jobs, HEADS, BM)
        TABLE = keys.TABLE + job.sequence * table_width
        _copy(q[0], Q + job.row * SIZE, job.rows, SIZE)
        _copy(q[1], Q + job.row * SIZE + RANK, job.rows, SIZE)
        _fetch(keys, TABLE, rings, first_key(job.segment), job.end, AHEAD)
        m, d = gl.arange(0, BM, gl.SliceLayout(1, VALUES)), gl.arange(0, RANK, gl.SliceLayout(0, VALUES))
        OWN = HELD + gl.program_id(0) * (BM * RANK) + (m[:, None] * RANK + d[None, :])
        top = gl.full((BM,), NO_SCORE, gl.float32, gl.SliceLayout(1, VALUES))
        total, acc = gl.zeros_like(top), gl.zeros((BM, RANK), gl.float32, VALUES)
        for segment in range(job.segment, segments(job.end)):
            held = (m < gl.where(segment > job.segment, job.rows, 0))[:, None]
            gl.store(OWN, acc, held)
            part_top, sums, part = _segment(q, keys, TABLE, rings, weights, job, segment, scale, HEADS, AHEAD)
            top, total, acc = merge(top, total, gl.load(OWN, held, 0.0), part_top, sums, part)
        store_job(OUT, LSE, SCRATCH, SUMS, job, m, d, top, total, acc, tokens, HEADS, RANK)
        async_copy.wait_group(0)  # a job without keys has not yet waited for the copy of its queries
        barrier()
        number = next_job(COUNTERS, number)
