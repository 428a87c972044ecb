"""The portable attention kernel for sequences with several queries."""

import triton
import triton.language as tl
from torch import Tensor

from ...operands import KvCache
from ...sequences import Sequences
from .. import launch
from ..overlap import wait_for_inputs
from ..sizes import next_power_of_2
from . import settings
from .softmax import find_sequence
from .walk import Keys, describe_keys, inside, store_result, walk


@triton.jit(do_not_specialize=["tokens", "table_width", "sequences"])
def _prefill(
    Q: tl.tensor, keys: Keys, OUT: tl.tensor, LSE: tl.tensor, STARTS: tl.tensor, KEY_COUNTS: tl.tensor,
    TILE_ENDS: tl.tensor, scale: float, tokens: int, table_width: int, sequences: int,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr,
    SINKS: tl.tensor, WINDOW: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Only the GPU knows the number of tiles, so each program loops and may handle several."""
    wait_for_inputs(OVERLAP)
    BQ: tl.constexpr = BM // GROUP
    kv_head, tiles = tl.program_id(1), tl.load(TILE_ENDS + sequences - 1)
    for turn in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        # Late queries take longest, so they start first.
        tile, m, d = tiles - 1 - turn, tl.arange(0, BM), tl.arange(0, WIDTH)
        sequence = find_sequence(TILE_ENDS, sequences, tile).to(tl.int64)
        start, length = tl.load(STARTS + sequence), tl.load(KEY_COUNTS + sequence)
        queries = tl.load(STARTS + sequence + 1) - start
        first = (tile - tl.load(TILE_ENDS + sequence) + tl.cdiv(queries, BQ)) * BQ
        query, head, cached = first + m // GROUP, kv_head * GROUP + m % GROUP, length - queries
        live, row = (m < BQ * GROUP) & (query < queries), (start + query).to(tl.int64) * HEADS + head
        q = tl.load(Q + row[:, None] * D + d[None, :], inside(live, d, D), 0.0)
        end = tl.minimum(length, cached + first + BQ)
        top, total, acc = walk(
            q, cached + query, cached + first, keys, sequence * table_width, kv_head, 0, end, scale, D, WINDOW
        )
        store_result(OUT, LSE, SINKS, top, total, acc, start + query, head, live, tokens, HEADS, D)


def prefill(
    q: Tensor, cache: KvCache, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None,
    window: int | None = None, sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """Writes attention for BF16 q [tokens, heads, size] to `out`, and any log-sum-exps to FP32 `lse` [heads, tokens].

    `scale` must include the factor log2(e). With a paged cache, sequences with one query are left to `decode`.
    """
    (tokens, heads, size), kv_heads, count = q.shape, cache.keys.shape[-2], len(sequences.key_counts)
    group = heads // kv_heads
    tiles = settings.prefill(group, size, sequences.paged, q.device)
    queries = tiles["BM"] // group
    # A CUDA graph is captured for many more sequences than it usually gets, so at most 16 of them add a program.
    programs = tokens // queries + (min(count, 16) if sequences.paged else count)
    _prefill[(programs, kv_heads)](
        q, describe_keys(cache, sequences), out, lse, sequences.query_starts, sequences.key_counts,
        sequences.tile_ends(queries), scale, tokens, sequences.keys.stride(0), count,
        heads, group, size, max(16, next_power_of_2(size)), SINKS=sinks, WINDOW=window,
        enable_fp_fusion=False, **tiles, **launch.overlap(q.device),
    )  # fmt: skip
