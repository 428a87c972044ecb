"""Latent attention on any GPU. It reads each tile twice, as keys and as values, to keep shared memory use small."""

import triton
import triton.language as tl

from ..attention.softmax import NO_SCORE, TILE, first_key, merge, segments
from ..attention.walk import Keys, inside
from ..launch import Settings
from ..overlap import wait_for_inputs
from ..sizes import next_power_of_2
from .jobs import count_jobs, next_job, read_job, row_sums, store_job, tile_at, weigh

SETTINGS: Settings = {"BM": 32, "num_warps": 8, "num_stages": 2}
_STEP = tl.constexpr(64)


@triton.jit
def _scores(Q: tl.tensor, q_live: tl.tensor, K: tl.tensor, k_live: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Returns the FP32 scores [queries, keys]. Q and K hold one pointer per row."""
    scores = tl.zeros((Q.shape[0], K.shape[0]), tl.float32)
    for first in range(0, SIZE, _STEP):
        d = (first + tl.arange(0, _STEP))[None, :]
        within = (SIZE % _STEP.value == 0) | (d < SIZE)
        q, k = (
            tl.load(Q[:, None] + d, q_live[:, None] & within, 0.0),
            tl.load(K[:, None] + d, k_live[:, None] & within, 0.0),
        )
        scores = tl.dot(q, k.T, scores)
    return scores


@triton.jit(do_not_specialize=["tokens", "table_width", "sequences"])
def attend_latents(
    Q: tl.tensor, keys: Keys, OUT: tl.tensor, LSE: tl.tensor, SCRATCH: tl.tensor, SUMS: tl.tensor, PARTS: tl.tensor,
    COUNTERS: tl.tensor, STARTS: tl.tensor, KEY_COUNTS: tl.tensor, TILE_ENDS: tl.tensor, scale: float, tokens: int,
    table_width: int, sequences: int, HEADS: tl.constexpr, RANK: tl.constexpr, SIZE: tl.constexpr, BM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Attends Q, BF16 [tokens, HEADS, SIZE], to the latents, and writes OUT, BF16 [tokens, HEADS, RANK].

    Decode passes SCRATCH, SUMS, PARTS and COUNTERS. Prefill passes STARTS, KEY_COUNTS, TILE_ENDS and optionally LSE.
    The others are None. `scale` must include the factor log2(e).
    """
    wait_for_inputs(OVERLAP)
    WIDTH: tl.constexpr = max(16, next_power_of_2(RANK))
    number, jobs = tl.program_id(0), count_jobs(COUNTERS, TILE_ENDS, sequences, HEADS, BM)
    while number < jobs:
        job = read_job(PARTS, STARTS, KEY_COUNTS, TILE_ENDS, sequences, number, jobs, HEADS, BM)
        m, n, d = tl.arange(0, BM), tl.arange(0, TILE), tl.arange(0, WIDTH)
        top, total, acc = (
            tl.full((BM,), NO_SCORE, tl.float32),
            tl.zeros((BM,), tl.float32),
            tl.zeros((BM, WIDTH), tl.float32),
        )
        for segment in range(job.segment, segments(job.end)):
            part_top, sums = tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BM,), tl.float32)
            part = tl.zeros((BM, WIDTH), tl.float32)
            for tile in range(first_key(segment) // TILE, tl.cdiv(tl.minimum(job.end, first_key(segment + 1)), TILE)):
                key = tile * TILE
                K = tile_at(keys, keys.TABLE + job.sequence * table_width, key) + n * keys.KEY_STEP
                scores = _scores(Q + job.row * SIZE + m * SIZE, m < job.rows, K, n < job.end - key, SIZE)
                p, part_top, shrink = weigh(scores, m, n, job.lead - key * HEADS, part_top, scale, HEADS)
                values = tl.load(K[:, None] + d[None, :], inside(n < job.end - key, d, RANK), 0.0)
                sums, part = sums * shrink + row_sums(p), tl.dot(p, values, part * shrink[:, None])
            top, total, acc = merge(top, total, acc, part_top, sums, part)
        store_job(OUT, LSE, SCRATCH, SUMS, job, m, d, top, total, acc, tokens, HEADS, RANK)
        number = next_job(COUNTERS, number)
