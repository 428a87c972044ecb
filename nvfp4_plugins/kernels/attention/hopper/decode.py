"""The decode kernel for Hopper, which stays memory-bound even while it dequantizes an 8-bit cache.

Keys and values are the left operands, so that no matmul pads a group's few query heads to 16 rows. Each of the four
warps dequantizes and scores a quarter of a tile's keys, and then handles a quarter of its values' channels.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ....operands import KvCache
from ...kv_cache import code_of_pair
from ...overlap import wait_for_inputs
from ...sizes import next_power_of_2
from .. import settings
from ..decode import Decoder
from ..decode_plan import read_part
from ..softmax import NO_SCORE, SHORT, TILE, first_key, merge_weights, reciprocal, segments
from ..walk import Keys
from .common import HEAD_SIZE, Shared, barrier

HALF = gl.constexpr(HEAD_SIZE.value // 2)
RUN = SHORT
"""Scales are loaded for this many keys at a time. It divides the length of every segment."""
FOUR_EACH = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
LEFT, RIGHT = (gl.constexpr(gl.DotOperandLayout(side, MMA.value, 2)) for side in (0, 1))


@gluon.jit
def _fetch(keys: Keys, TABLE: gl.tensor, head: gl.tensor, rings: gl.tuple, tile: gl.tensor, stop: gl.tensor) -> None:
    """Starts to copy a tile into shared memory, with zeros from key `stop` on."""
    key, stage = tile * TILE, tile % rings[0].shape[0]
    WORDS: gl.constexpr = rings[0].shape[2]
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WORDS, WORDS // 8], [4, 1], [1, 0])
    if key < stop:
        n, d = gl.arange(0, TILE, gl.SliceLayout(1, COPY))[:, None], gl.arange(0, WORDS, gl.SliceLayout(0, COPY))
        page, within = gl.load(TABLE + key // keys.PAGE).to(gl.int64), tile % (keys.PAGE // TILE) * TILE
        base, at = (
            page * keys.PAGE_STEP + within * keys.KEY_STEP + head * keys.HEAD_STEP,
            n * keys.KEY_STEP + d[None, :],
        )
        async_copy.async_copy_global_to_shared(rings[0].index(stage), keys.K + base + at, n < stop - key)
        async_copy.async_copy_global_to_shared(rings[1].index(stage), keys.V + base + at, n < stop - key)
    async_copy.commit_group()


@gluon.jit
def _load_scales(keys: Keys, TABLE: gl.tensor, head: gl.tensor, first: gl.tensor, end: gl.tensor) -> gl.tuple:
    """Loads the scales of RUN keys and values. It reads whole tiles, so that a thread's four scales take one load."""
    key = gl.multiple_of(first, RUN) + gl.arange(0, RUN, FOUR_EACH)
    live = key < (end + TILE - 1) // TILE * TILE
    page = gl.load(TABLE + key // keys.PAGE, live, 0).to(gl.int64)
    at = page * keys.SCALE_PAGE_STEP + key % keys.PAGE * keys.SCALE_KEY_STEP + head * keys.SCALE_HEAD_STEP
    return gl.load(keys.K_SCALES + at, live), gl.load(keys.V_SCALES + at, live)


@gluon.jit
def _store_scales(target: Shared, scales: gl.tensor, count: gl.tensor) -> None:
    """Stores the scales in shared memory, times 64 as `code_of_pair` expects, with zeros from index `count` on."""
    scales = gl.where(gl.arange(0, RUN, FOUR_EACH) < count, scales.to(gl.float32) * 64, 0.0)
    target._reinterpret(gl.bfloat16, [RUN], target.layout).store(scales.to(gl.bfloat16))


@gluon.jit
def _halves(tile: Shared, scales: Shared, KEY_AXIS: gl.constexpr) -> gl.tuple:
    """Returns the first and the second half of a tile's channels in BF16, each with its keys along KEY_AXIS."""
    ORDER: gl.constexpr = (KEY_AXIS, 1 - KEY_AXIS)
    if tile.shape[1] == HEAD_SIZE:
        return tile.slice(0, HALF, 1).permute(ORDER).load(LEFT), tile.slice(HALF, HALF, 1).permute(ORDER).load(LEFT)
    else:
        pairs = tile.permute(ORDER).load(LEFT)
        each = gl.expand_dims(scales.load(gl.SliceLayout(1 - KEY_AXIS, LEFT)), 1 - KEY_AXIS)
        return code_of_pair(pairs, each, False), code_of_pair(pairs, each, True)


@gluon.jit
def _tile(
    q: gl.tuple, keys: Keys, TABLE: gl.tensor, head: gl.tensor, rings: gl.tuple, scales: gl.tuple,
    tile: gl.tensor, end: gl.tensor, scale: float, part: gl.tuple,
) -> gl.tuple:  # fmt: skip
    """Adds a tile to its segment as `walk.walk` does, but with the heads as columns. Every row holds the same sums."""
    STAGES: gl.constexpr = rings[0].shape[0]
    top, sums, low, high = part
    n, own = gl.arange(0, TILE, gl.SliceLayout(1, MMA))[:, None], tile % (RUN // TILE)
    async_copy.wait_group(STAGES - 2)
    barrier()
    k = _halves(rings[0].index(tile % STAGES), scales[0].index(own), 0)
    scores = mma_v2(k[1], q[1], mma_v2(k[0], q[0], gl.zeros(sums.shape, gl.float32, MMA)))
    v = _halves(rings[1].index(tile % STAGES), scales[1].index(own), 1)
    scores = gl.convert_layout(gl.where(n < end - tile * TILE, scores, -float("inf")), RIGHT)
    _fetch(keys, TABLE, head, rings, tile + STAGES - 1, end)
    new_top = gl.maximum(top, gl.max(scores, 0) * scale)
    p = gl.exp2(gl.fma(scores, scale, -new_top[None, :])).to(gl.bfloat16)
    shrink = gl.convert_layout(gl.exp2(top - new_top), gl.SliceLayout(0, MMA))[None, :]
    sums = mma_v2(gl.full((HALF, TILE), 1, gl.bfloat16, LEFT), p, sums * shrink)
    return new_top, sums, mma_v2(v[0], p, low * shrink), mma_v2(v[1], p, high * shrink)


@gluon.jit
def _walk(
    q: gl.tuple, keys: Keys, TABLE: gl.tensor, head: gl.tensor, rings: gl.tuple, scales: gl.tuple,
    first_segment: gl.tensor, end: gl.tensor, scale: float,
) -> gl.tuple:  # fmt: skip
    """Loops over a part's segments. Loads run ahead across segments, by a few tiles, and for scales by RUN keys."""
    BM: gl.constexpr = q[0].shape[1]
    for ahead in gl.static_range(rings[0].shape[0] - 1):
        _fetch(keys, TABLE, head, rings, first_key(first_segment) // TILE + ahead, end)
    if keys.CODES:
        loaded = _load_scales(keys, TABLE, head, first_key(first_segment), end)
    zeros = gl.zeros((HALF, BM), gl.float32, MMA)
    top, total, low, high = gl.full((1, BM), NO_SCORE, gl.float32, MMA), zeros, zeros, zeros
    for segment in range(first_segment, segments(end)):
        part = gl.full((BM,), NO_SCORE, gl.float32, gl.SliceLayout(0, RIGHT)), zeros, zeros, zeros
        for run in range(first_key(segment), gl.minimum(end, first_key(segment + 1)), RUN):
            if keys.CODES:
                _store_scales(scales[0], loaded[0], end - run)
                _store_scales(scales[1], loaded[1], end - run)
                loaded = _load_scales(keys, TABLE, head, run + RUN, end)
            for tile in range(run // TILE, (gl.minimum(end, run + RUN) + TILE - 1) // TILE):
                part = _tile(q, keys, TABLE, head, rings, scales, tile, end, scale, part)
        top, old, new = merge_weights(top, gl.convert_layout(part[0], gl.SliceLayout(0, MMA))[None, :])
        total, low, high = total * old + part[1] * new, low * old + part[2] * new, high * old + part[3] * new
    return top, total, low, high


@gluon.jit(do_not_specialize=["table_width"])
def _hopper_decode(
    Q: gl.tensor, keys: Keys, OUT: gl.tensor, SCRATCH: gl.tensor, SUMS: gl.tensor, PARTS: gl.tensor,
    COUNTERS: gl.tensor, scale: float, table_width: int,
    HEADS: gl.constexpr, GROUP: gl.constexpr, BM: gl.constexpr, STAGES: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    KV_HEADS: gl.constexpr = HEADS // GROUP
    RING: gl.constexpr = (STAGES, TILE, HALF if keys.CODES else HEAD_SIZE)
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    rings = [gl.allocate_shared_memory(keys.K.dtype.element_ty, RING, SWIZZLED) for _ in (0, 1)]
    scales = [gl.allocate_shared_memory(gl.bfloat16, (RUN // TILE, TILE), PLAIN) for _ in (0, 1)]
    job, jobs = gl.program_id(0), gl.load(COUNTERS) * KV_HEADS
    sequence, token, first_segment, end, slot = read_part(PARTS, job // KV_HEADS)
    wait_for_inputs(OVERLAP)
    while job < jobs:
        kv_head, row = (job % KV_HEADS).to(gl.int64), token.to(gl.int64) * HEADS + job % KV_HEADS * GROUP
        d, m = (
            gl.arange(0, HALF, gl.SliceLayout(1, RIGHT))[:, None],
            gl.arange(0, BM, gl.SliceLayout(0, RIGHT))[None, :],
        )
        q = [gl.load(Q + row * HEAD_SIZE + (m * HEAD_SIZE + d + side), m < GROUP, 0.0) for side in (0, HALF)]
        TABLE = keys.TABLE + sequence * table_width
        top, total, low, high = _walk(q, keys, TABLE, kv_head, rings, scales, first_segment, end, scale)

        d, m = gl.arange(0, HALF, gl.SliceLayout(1, MMA))[:, None], gl.arange(0, BM, gl.SliceLayout(0, MMA))[None, :]
        if slot < 0:
            AT, factor = OUT + row * HEAD_SIZE + (m * HEAD_SIZE + d), reciprocal(total)
            gl.store(AT, (low * factor).to(gl.bfloat16), m < GROUP)
            gl.store(AT + HALF, (high * factor).to(gl.bfloat16), m < GROUP)
        else:
            at = slot * HEADS + job % KV_HEADS * GROUP + m
            gl.store(SCRATCH + at * HEAD_SIZE + d, low, m < GROUP)
            gl.store(SCRATCH + at * HEAD_SIZE + d + HALF, high, m < GROUP)
            gl.store(SUMS + 2 * at + d, gl.where(d == 0, top, total), (m < GROUP) & (d < 2))
        job = jobs
        if jobs > gl.num_programs(0):
            job = gl.num_programs(0) + gl.atomic_add(COUNTERS + 1, 1, sem="relaxed")
            sequence, token, first_segment, end, slot = read_part(PARTS, gl.minimum(job, jobs - 1) // KV_HEADS)


def decoder(q: Tensor, cache: KvCache) -> Decoder:
    """Returns the Hopper kernel for a batch with at most len(q) decoding sequences. `q` is [tokens, heads, size].

    The settings depend on the cache, because a BF16 tile takes twice the shared memory and half the work of an 8-bit
    one.
    """
    (count, heads, _), kv_heads, sms = q.shape, cache.keys.shape[2], settings.sm_count(q.device)
    columns = max(8, next_power_of_2(heads // kv_heads))
    if cache.key_scales is None:
        stages, on_each = 3, 2
    else:
        stages, on_each = (3, 4) if 3 * sms < count * kv_heads <= 4 * sms and columns == 8 else (4, 3)
    return Decoder(
        _hopper_decode, {"BM": columns, "STAGES": stages, "maxnreg": min(255, 512 // on_each // 8 * 8)}, on_each * sms
    )
