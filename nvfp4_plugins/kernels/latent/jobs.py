"""What the latent attention kernels share: their jobs, the address of a tile, and one step of the online softmax.

All heads read the same latents, so a job's rows are consecutive (token, head) pairs of one sequence. With a
`decode_plan`, a job covers the keys of one part, and without one it covers all keys that its rows can see. Tiles and
segments are summed in the order that `attention.softmax` defines.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..attention.decode_plan import read_part
from ..attention.softmax import LN_2, TILE, find_sequence, normalize
from ..attention.walk import Keys


class Job(NamedTuple):
    """One program's unit of work: up to BM (token, head) pairs of one sequence, against a range of its keys."""

    sequence: Any
    row: Any
    """The index of the job's first row among all (token, head) pairs."""
    rows: Any
    """The number of the sequence's rows from that one on, which may exceed BM."""
    lead: Any
    """The first row's position in the sequence times the number of heads, plus its head."""
    segment: Any
    """The first segment of the job's keys."""
    end: Any
    """The end of the job's keys, exclusive."""
    scratch: Any
    """The job's first row in scratch memory, or -1 if it covers all its queries' keys and writes the output."""


@triton.jit
def count_jobs(
    COUNTERS: tl.tensor, TILE_ENDS: tl.tensor, sequences: int, HEADS: tl.constexpr, BM: tl.constexpr
) -> tl.tensor:
    """Returns the number of jobs, from the plan's COUNTERS in decode and from TILE_ENDS in prefill."""
    return tl.load(TILE_ENDS + sequences - 1) if COUNTERS is None else tl.load(COUNTERS) * ((HEADS + BM - 1) // BM)


@triton.jit
def next_job(COUNTERS: tl.tensor, job: tl.tensor) -> tl.tensor:
    """Returns this program's next job. A plan's parts vary widely in length, so any free program takes the next."""
    return tl.num_programs(0) + (job if COUNTERS is None else tl.atomic_add(COUNTERS + 1, 1, sem="relaxed"))


@triton.jit
def read_job(
    PARTS: tl.tensor, STARTS: tl.tensor, KEY_COUNTS: tl.tensor, TILE_ENDS: tl.tensor, sequences: int, job: tl.tensor,
    jobs: tl.tensor, HEADS: tl.constexpr, BM: tl.constexpr,
) -> Job:  # fmt: skip
    """Returns the `Job` with index `job`, from the plan's PARTS in decode and from TILE_ENDS in prefill."""
    if PARTS is None:
        tile = jobs - 1 - job  # late queries take longest, so they start first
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
    """Returns the address of the latent at position `key`. TABLE points at the sequence's entry in `Sequences.keys`."""
    if keys.PAGE == 0:
        return keys.K + (tl.load(TABLE).to(tl.int64) + key) * keys.KEY_STEP
    else:
        page = tl.load(TABLE + key // keys.PAGE).to(tl.int64)
        return keys.K + (page * keys.PAGE_STEP + key % keys.PAGE * keys.KEY_STEP)


@triton.jit
def weigh(
    scores: tl.tensor, m: tl.tensor, n: tl.tensor, reach: tl.tensor, top: tl.tensor, scale: float, HEADS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Masks scores [BM, TILE]. Returns their BF16 weights, the new row maxima, and the factors for the earlier sums.

    `reach` is `Job.lead`, with positions counted from the tile's first key.
    """
    if reach < (TILE - 1) * HEADS:
        scores = tl.where(n[None, :] * HEADS <= (reach + m)[:, None], scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    return tl.exp2(tl.fma(scores, scale, -new_top[:, None])).to(tl.bfloat16), new_top, tl.exp2(top - new_top)


@triton.jit
def row_sums(p: tl.tensor) -> tl.tensor:
    """Returns the FP32 row sums of a tile's weights, added as integers in units of 2^-22 so that any order agrees."""
    units = (p.to(tl.float32) + 2.0).to(tl.int32, bitcast=True) - 0x40000000
    return tl.sum(units, 1).to(tl.float32) * 2.0**-22


@triton.jit
def store_job(
    OUT: tl.tensor, LSE: tl.tensor, SCRATCH: tl.tensor, SUMS: tl.tensor, job: Job, m: tl.tensor, d: tl.tensor,
    top: tl.tensor, total: tl.tensor, acc: tl.tensor, tokens: int, HEADS: tl.constexpr, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a job's normalized result to OUT and any LSE, or its softmax state to SCRATCH and SUMS if it is split."""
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
