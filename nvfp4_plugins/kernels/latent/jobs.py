"""What latent attention's kernels share: their jobs, where a tile of latents lies, and the softmax's step.

All heads read the same latents, so a job's rows are consecutive (token, head) pairs of one sequence. A kernel that
gets a `decode_plan` takes its parts, and otherwise whole sequences. The order of the sums is `attention.softmax`'s.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..attention.decode_plan import read_part
from ..attention.softmax import LN_2, TILE, find_sequence, normalize
from ..attention.walk import Keys


class Job(NamedTuple):
    sequence: Any
    row: Any
    """Its first row among all (token, head) pairs."""
    rows: Any
    lead: Any
    """Its first row's position times the number of heads, plus its head."""
    segment: Any
    end: Any
    """Of its keys."""
    scratch: Any
    """Its first row in the scratch memory, or -1 if it has all of its queries' keys."""


@triton.jit
def count_jobs(
    COUNTERS: tl.tensor, TILE_ENDS: tl.tensor, sequences: int, HEADS: tl.constexpr, BM: tl.constexpr
) -> tl.tensor:
    return tl.load(TILE_ENDS + sequences - 1) if COUNTERS is None else tl.load(COUNTERS) * ((HEADS + BM - 1) // BM)


@triton.jit
def next_job(COUNTERS: tl.tensor, job: tl.tensor) -> tl.tensor:
    """A plan's parts differ widely in length, so they go to whichever program is free."""
    return tl.num_programs(0) + (job if COUNTERS is None else tl.atomic_add(COUNTERS + 1, 1, sem="relaxed"))


@triton.jit
def read_job(
    PARTS: tl.tensor, STARTS: tl.tensor, KEY_COUNTS: tl.tensor, TILE_ENDS: tl.tensor, sequences: int, job: tl.tensor,
    jobs: tl.tensor, HEADS: tl.constexpr, BM: tl.constexpr,
) -> Job:  # fmt: skip
    if PARTS is None:
        tile = jobs - 1 - job  # late queries take longest, so go first
        sequence = find_sequence(TILE_ENDS, sequences, tile).to(tl.int64)
        token, length = tl.load(STARTS + sequence), tl.load(KEY_COUNTS + sequence)
        queries = tl.load(STARTS + sequence + 1) - token
        first = (tile - tl.load(TILE_ENDS + sequence - 1, sequence > 0, 0)) * BM
        lead, segment, scratch = (length - queries) * HEADS + first, job * 0, job * 0 - 1
        end = tl.minimum(length, tl.maximum(lead + BM - 1, 0) // HEADS + 1)
    else:
        GROUPS: tl.constexpr = (HEADS + BM - 1) // BM
        sequence, token, segment, end, slot = read_part(PARTS, job // GROUPS)
        queries, first = 1, job % GROUPS * BM
        lead, scratch = (end - 1) * HEADS + first, tl.where(slot < 0, -1, slot * HEADS + first)
    return Job(sequence, token.to(tl.int64) * HEADS + first, queries * HEADS - first, lead, segment, end, scratch)


@triton.jit
def tile_at(keys: Keys, TABLE: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The address of a sequence's latent."""
    if keys.PAGE == 0:
        return keys.K + (tl.load(TABLE).to(tl.int64) + key) * keys.KEY_STEP
    else:
        page = tl.load(TABLE + key // keys.PAGE).to(tl.int64)
        return keys.K + (page * keys.PAGE_STEP + key % keys.PAGE * keys.KEY_STEP)


@triton.jit
def weigh(
    scores: tl.tensor, m: tl.tensor, n: tl.tensor, reach: tl.tensor, top: tl.tensor, scale: float, HEADS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile's BF16 weights, the rows' largest scores so far, and the factors of their earlier sums.

    `reach` is the job's lead, counted from the tile's first key.
    """
    if reach < (TILE - 1) * HEADS:
        scores = tl.where(n[None, :] * HEADS <= (reach + m)[:, None], scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    return tl.exp2(tl.fma(scores, scale, -new_top[:, None])).to(tl.bfloat16), new_top, tl.exp2(top - new_top)


@triton.jit
def row_sums(p: tl.tensor) -> tl.tensor:
    """Of a tile's weights, in units of 2^-22 and as integers, so that the order does not show."""
    units = (p.to(tl.float32) + 2.0).to(tl.int32, bitcast=True) - 0x40000000
    return tl.sum(units, 1).to(tl.float32) * 2.0**-22


@triton.jit
def store_job(
    OUT: tl.tensor, LSE: tl.tensor, SCRATCH: tl.tensor, SUMS: tl.tensor, job: Job, m: tl.tensor, d: tl.tensor,
    top: tl.tensor, total: tl.tensor, acc: tl.tensor, tokens: int, HEADS: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    live, at = m < job.rows, m[:, None] * RANK + d[None, :]
    inside = live[:, None] if d.shape[0] == RANK else live[:, None] & (d < RANK)[None, :]
    if job.scratch < 0:
        tl.store(OUT + job.row * RANK + at, normalize(total, acc), inside)
        if LSE is not None:
            pair = (job.row % HEADS).to(tl.int32) + m
            place = (pair % HEADS).to(tl.int64) * tokens + job.row // HEADS + pair // HEADS
            tl.store(LSE + place, (top + tl.log2(total)) * LN_2, live)
    elif SCRATCH is not None:
        tl.store(SCRATCH + job.scratch * RANK + at, acc, inside)
        tl.store(SUMS + 2 * (job.scratch + m), top, live)
        tl.store(SUMS + 2 * (job.scratch + m) + 1, total, live)
