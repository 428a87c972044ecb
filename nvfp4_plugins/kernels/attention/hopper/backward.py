"""Attention's backward pass for Hopper. Gradients need not be batch-invariant, so it sums in no fixed order.

A program holds 128 keys and their values, and loops over the queries of one head that can see them. It accumulates the
key and value gradients in registers, and adds the query gradients to global memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ....sequences import Sequences
from ..softmax import LOG2_E, find_sequence
from .common import HEAD_SIZE, TILE_LAYOUT, Shared, Source, barrier

QUERIES, KEYS, STAGES = gl.constexpr(64), gl.constexpr(128), gl.constexpr(3)
NARROW, WIDE = (
    gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, n, 16])) for n in (QUERIES.value, HEAD_SIZE.value)
)
ROW_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(0, 32, rank=1))
TILE_SIZE = gl.constexpr(QUERIES.value * HEAD_SIZE.value)


@triton.jit
def _tile_of(STARTS: tl.tensor, ENDS: tl.tensor, sequences: int, tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns a tile's sequence, that sequence's first token and length, and the tile's index within it."""
    sequence = find_sequence(ENDS, sequences, tile)
    start, before = tl.load(STARTS + sequence), tl.load(ENDS + sequence - 1, sequence > 0, 0)
    return sequence, start, tl.load(STARTS + sequence + 1) - start, tile - before


@triton.jit(do_not_specialize=["sequences", "tokens"])
def _prepare(
    GRAD: tl.tensor, OUT: tl.tensor, LSE: tl.tensor, ROWS: tl.tensor, DQ_SUMS: tl.tensor,
    STARTS: tl.tensor, ENDS: tl.tensor, sequences: int, tokens: int, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each query's negated base-2 log-sum-exp and its sum of output * gradient to ROWS, and zeroes DQ_SUMS."""
    _, start, length, tile = _tile_of(STARTS, ENDS, sequences, tl.program_id(0))
    head, m = tl.program_id(1).to(tl.int64), tl.arange(0, QUERIES)
    own, live, token = (
        head * tl.num_programs(0) + tl.program_id(0),
        tile * QUERIES + m < length,
        start + tile * QUERIES + m,
    )
    at = (token.to(tl.int64) * HEADS + head)[:, None] * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
    products = tl.load(GRAD + at, live[:, None], 0.0).to(tl.float32) * tl.load(OUT + at, live[:, None], 0.0)
    # An infinite log-sum-exp gives weights of zero to the rows past the end of the sequence.
    tl.store(ROWS + own * 2 * QUERIES + m, tl.load(LSE + head * tokens + token, live, float("inf")) * -LOG2_E)
    tl.store(ROWS + (own * 2 + 1) * QUERIES + m, tl.sum(products, 1))
    tl.store(DQ_SUMS + own * TILE_SIZE + tl.arange(0, TILE_SIZE), 0.0)


@triton.jit(do_not_specialize=["sequences"])
def _finish(
    DQ_SUMS: tl.tensor, DQ: tl.tensor, STARTS: tl.tensor, ENDS: tl.tensor, scale: float, sequences: int,
    HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Scales the summed query gradients, undoes the register order of `_add`, and writes them as BF16."""
    _, start, length, tile = _tile_of(STARTS, ENDS, sequences, tl.program_id(0))
    head, query = tl.program_id(1).to(tl.int64), tile * QUERIES + tl.arange(0, QUERIES)[:, None]
    sums = tl.load(DQ_SUMS + (head * tl.num_programs(0) + tl.program_id(0)) * TILE_SIZE + tl.arange(0, TILE_SIZE))
    dq = tl.reshape(tl.permute(tl.reshape(sums * scale, (8, 8, 8, 4, 2, 2)), (1, 3, 5, 0, 4, 2)), (QUERIES, HEAD_SIZE))
    at = ((start + query).to(tl.int64) * HEADS + head) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
    tl.store(DQ + at, dq.to(tl.bfloat16), query < length)


# Triton 3.6 has no bulk reduction to global memory, and its atomics would stall the matmuls, so this is done in PTX.
# Each warp stages and adds 4 KiB.
_STAGING = gl.constexpr("{.shared .align 1024 .b8 staging[32768]; mov.u32 $0, staging;}")
_AWAIT_ADDITION = gl.constexpr("cp.async.bulk.wait_group.read 0; bar.warp.sync -1; mov.u32 $0, 0;")
_STAGE = gl.constexpr("st.shared.v4.f32 [$4], {$8, $9, $10, $11};")
_START_ADDITION = gl.constexpr("""{
.reg .pred first; .reg .b32 at; .reg .b64 target;
fence.proxy.async.shared::cta; bar.warp.sync -1;
mov.u32 at, %laneid; setp.eq.u32 first, at, 0;
mov.u32 at, %tid.x; shl.b32 at, at, 7; cvt.u64.u32 target, at; add.u64 target, target, $1; add.u32 at, at, $2;
@first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [target], [at], 4096;
cp.async.bulk.commit_group; mov.u32 $0, 0;
}""")


@gluon.jit
def _add(SUMS: gl.tensor, dq: gl.tensor, staging: gl.tensor) -> None:
    """Adds dq [channels, queries] to global memory in register order, which `_finish` undoes."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [8, 1], [1, 0])
    dq = dq.reshape((8, 2, 8, 8, 4, 2)).permute((0, 3, 2, 4, 1, 5)).reshape((8, TILE_SIZE // 8))
    warp, own = gl.arange(0, 8, gl.SliceLayout(1, LAYOUT)), gl.arange(0, TILE_SIZE // 8, gl.SliceLayout(0, LAYOUT))
    at = staging + 4 * (warp[:, None] * (TILE_SIZE // 8) + own[None, :])
    gl.inline_asm_elementwise(_AWAIT_ADDITION, "=r", [], gl.int32, is_pure=False, pack=1)
    dq = gl.convert_layout(dq, LAYOUT, assert_trivial=True)
    gl.inline_asm_elementwise(_STAGE, "=r,=r,=r,=r,r,r,r,r,f,f,f,f", [at, dq], gl.int32, is_pure=False, pack=4)
    gl.inline_asm_elementwise(_START_ADDITION, "=r,l,r", [SUMS.to(gl.int64), staging], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _fetch(
    sources: gl.tuple, rings: gl.tuple, full: Shared, step: gl.tensor, steps: gl.tensor, origin: gl.tuple
) -> None:
    """Starts to copy a tile's queries, its output gradient and its rows from `_prepare` into shared memory."""
    stage, wanted, tile = step % STAGES, step < steps, [origin[0] + step * QUERIES, origin[1]]
    mbarrier.expect(full.index(stage), 4 * TILE_SIZE + 8 * QUERIES, pred=wanted)
    for part in gl.static_range(3):
        at = tile if part < 2 else [(origin[2] + step) * 2 * QUERIES]
        tma.async_copy_global_to_shared(sources[part], at, full.index(stage), rings[part].index(stage), wanted)


@gluon.jit
def _left(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.DotOperandLayout(0, WIDE, 2), assert_trivial=True)


@gluon.jit(do_not_specialize=["sequences", "tiles"])
def _hopper_backward(
    Q: Source, GRAD: Source, ROWS: Source, K: Source, V: Source, DQ_SUMS: gl.tensor, DK: gl.tensor, DV: gl.tensor,
    STARTS: gl.tensor, QUERY_ENDS: gl.tensor, KEY_ENDS: gl.tensor, scale: float, sequences: int, tiles: int,
    HEADS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """All matmuls are transposed, so that their rows are keys or channels."""
    sequence, start, length, block = _tile_of(STARTS, KEY_ENDS, sequences, gl.program_id(0))
    head, key = gl.program_id(1), block * KEYS
    if key >= length:
        return
    own = gl.allocate_shared_memory(gl.bfloat16, (2, KEYS, HEAD_SIZE), TILE_LAYOUT)
    queries = [gl.allocate_shared_memory(gl.bfloat16, (STAGES, QUERIES, HEAD_SIZE), TILE_LAYOUT) for _ in (0, 1)]
    rows = gl.allocate_shared_memory(gl.float32, (STAGES, 2 * QUERIES), ROW_LAYOUT)
    exchange = gl.allocate_shared_memory(gl.bfloat16, (1, KEYS, QUERIES), TILE_LAYOUT)
    full = gl.allocate_shared_memory(gl.int64, (STAGES + 1, 1), mbarrier.MBarrierLayout())
    for each in gl.static_range(STAGES + 1):
        mbarrier.init(full.index(each), count=1)
    hopper.fence_async_shared()
    mbarrier.expect(full.index(STAGES), 4 * KEYS * HEAD_SIZE)
    tma.async_copy_global_to_shared(K, [start + key, head // GROUP * HEAD_SIZE], full.index(STAGES), own.index(0))
    tma.async_copy_global_to_shared(V, [start + key, head // GROUP * HEAD_SIZE], full.index(STAGES), own.index(1))
    first = head * tiles + gl.load(QUERY_ENDS + sequence - 1, sequence > 0, 0) + key // QUERIES
    steps, origin = (length - key + QUERIES - 1) // QUERIES, (start + key, head * HEAD_SIZE, first)
    sources, rings = (Q, GRAD, ROWS), (queries[0], queries[1], rows)
    for ahead in gl.static_range(STAGES - 1):
        _fetch(sources, rings, full, ahead, steps, origin)
    barrier()
    mbarrier.wait(full.index(STAGES), 0)

    zeros, dk = gl.zeros((KEYS, QUERIES), gl.float32, NARROW), gl.zeros((KEYS, HEAD_SIZE), gl.float32, WIDE)
    dv, SUMS = dk, DQ_SUMS + first.to(gl.int64) * TILE_SIZE
    staging = gl.inline_asm_elementwise(_STAGING, "=r", [], gl.int32, is_pure=False, pack=1)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, NARROW)
    for step in range(steps):
        # The compiler cannot tell that `zero` is 0. If it could, it would keep every matmul's addresses in registers.
        stage, zero = step % STAGES, step >> 30
        k, v, shared = own.index(zero), own.index(zero + 1), exchange.index(zero)
        barrier()
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        q, grad, row = queries[0].index(stage), queries[1].index(stage), rows.index(stage)
        lse = row.slice(0, QUERIES).load(COLUMNS)[None, :]
        scores = hopper.warpgroup_mma(k, q.permute((1, 0)), zeros, use_acc=False, is_async=True)
        dp = hopper.warpgroup_mma(v, grad.permute((1, 0)), zeros, use_acc=False, is_async=True)
        p = gl.exp2(gl.fma(hopper.warpgroup_mma_wait(1, deps=[scores]), scale * LOG2_E, lse))
        if step < KEYS // QUERIES:
            n, m = gl.arange(0, KEYS, gl.SliceLayout(1, NARROW))[:, None], gl.arange(0, QUERIES, COLUMNS)[None, :]
            p = gl.where(n - step * QUERIES - (m & 6) <= m & ~6, p, 0.0)  # the right side is a constant
        weights = _left(p.to(gl.bfloat16))
        dp = hopper.warpgroup_mma_wait(0, deps=[dp])
        ds = (p * (dp - row.slice(QUERIES, QUERIES).load(COLUMNS)[None, :])).to(gl.bfloat16)
        shared.store(ds)
        ds = _left(ds)
        dv = hopper.warpgroup_mma(weights, grad, dv, is_async=True)
        hopper.fence_async_shared()
        barrier()
        dq = hopper.warpgroup_mma(k.permute((1, 0)), shared, zeros, use_acc=False, is_async=True)
        _fetch(sources, rings, full, step + STAGES - 1, steps, origin)
        dk = hopper.warpgroup_mma(ds, q, dk, is_async=True)
        _add(SUMS + step * TILE_SIZE, hopper.warpgroup_mma_wait(1, deps=[dq]), staging)
        dk, dv, weights, ds = hopper.warpgroup_mma_wait(0, deps=[dk, dv, weights, ds])
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)

    n, d = gl.arange(0, KEYS, gl.SliceLayout(1, WIDE))[:, None], gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, WIDE))
    base, at = ((start + key).to(gl.int64) * HEADS + head) * HEAD_SIZE, n * (HEADS * HEAD_SIZE) + d[None, :]
    gl.store(DK + base + at, (dk * scale).to(gl.bfloat16), n < length - key)
    gl.store(DV + base + at, dv.to(gl.bfloat16), n < length - key)


def _tiles_of(x: Tensor, rows: gl.constexpr) -> TensorDescriptor:
    width = x.shape[1] * x.shape[2]
    return TensorDescriptor(x, [len(x), width], [width, 1], [rows.value, HEAD_SIZE.value], TILE_LAYOUT.value)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the BF16 gradients of q, k and v, from the arguments of `reference.strict.attention_backward`."""
    (tokens, heads, _), count, starts = q.shape, len(sequences.key_counts), sequences.query_starts
    tiles, blocks = (tokens // size.value + count for size in (QUERIES, KEYS))
    query_ends, key_ends = sequences.tile_ends(QUERIES.value), sequences.tile_ends(KEYS.value)
    rows, sums = (lse.new_empty(heads * tiles * size) for size in (2 * QUERIES.value, TILE_SIZE.value))
    _prepare[(tiles, heads)](grad, out, lse, rows, sums, starts, query_ends, count, tokens, heads)

    dk, dv = torch.empty_like(q), torch.empty_like(q)
    row_source = TensorDescriptor.from_tensor(rows, [2 * QUERIES.value], ROW_LAYOUT.value)
    _hopper_backward[(blocks, heads)](
        _tiles_of(q, QUERIES), _tiles_of(grad, QUERIES), row_source, _tiles_of(k, KEYS), _tiles_of(v, KEYS),
        sums, dk, dv, starts, query_ends, key_ends, scale, count, tiles, heads, heads // k.shape[1], num_warps=8,
    )  # fmt: skip
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))
    dq = torch.empty_like(q)
    _finish[(tiles, heads)](sums, dq, starts, query_ends, scale, count, heads)
    return dq, dk, dv
