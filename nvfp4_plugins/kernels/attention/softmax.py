"""The order of attention's sums. Every forward kernel follows it, so a query's bits do not depend on the batch.

Keys are split into tiles, and tiles are grouped into segments, both counted from the start of the sequence. Each
segment gets its own online softmax, and segments are merged in ascending order. So the result is the same whether one
program handles all segments or several share them. Tiles beyond a query's position change nothing. The softmax's sum is
a matmul with ones, because the tensor cores add in the same order for every tile shape and `tl.sum` does not.

The state of a softmax is `top`, each row's largest score in base 2; `total`, the sum of its weights; and `acc`, the
weighted sum of its values.
"""

import triton
import triton.language as tl

from ...sequences import KEY_TILE

TILE = tl.constexpr(KEY_TILE)
SHORT, SHORT_SEGMENTS, LONG = tl.constexpr(512), tl.constexpr(16), tl.constexpr(1024)
"""The first SHORT_SEGMENTS segments have SHORT keys, so short sequences also spread over programs. Others have LONG."""
NO_SCORE = tl.constexpr(-1e30)
LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)


@triton.jit
def first_key(segment: tl.tensor) -> tl.tensor:
    """Returns the position of a segment's first key."""
    return tl.maximum(segment - SHORT_SEGMENTS, 0) * (LONG - SHORT) + segment * SHORT


@triton.jit
def segments(keys: tl.tensor) -> tl.tensor:
    """Returns the number of segments that cover this many keys."""
    EARLY: tl.constexpr = SHORT * SHORT_SEGMENTS
    return (tl.minimum(keys, EARLY) + SHORT - 1) // SHORT + (tl.maximum(keys - EARLY, 0) + LONG - 1) // LONG


@triton.jit
def merge_weights(top: tl.tensor, new_top: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the larger of two maxima, and the factors that rescale the old and the new sums to it."""
    both = tl.maximum(top, new_top)
    return both, tl.exp2(top - both), tl.exp2(new_top - both)


@triton.jit
def merge(
    top: tl.tensor, total: tl.tensor, acc: tl.tensor, new_top: tl.tensor, new_total: tl.tensor, new_acc: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Merges a segment's state into that of the earlier ones. A state is FP32 [rows], [rows] and [rows, size]."""
    both, old, new = merge_weights(top, new_top)
    return both, total * old + new_total * new, acc * old[:, None] + new_acc * new[:, None]


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    """Returns the correctly rounded 1 / total, or 1 where the total is 0, so that a query without keys gets zeros."""
    return tl.div_rn(1.0, tl.where(total == 0, 1.0, total))


@triton.jit
def normalize(total: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Divides acc [rows, size] by total [rows], and rounds the result to BF16."""
    return (acc * reciprocal(total)[:, None]).to(tl.bfloat16)


@triton.jit
def find_sequence(TILE_ENDS: tl.tensor, sequences: int, tile: tl.tensor) -> tl.tensor:
    """Returns the sequence that a tile of queries belongs to, by binary search in `Sequences.tile_ends`."""
    low, high = tile * 0, tile * 0 + sequences - 1
    while low < high:
        middle = (low + high) // 2
        beyond = tl.load(TILE_ENDS + middle) <= tile
        low, high = tl.where(beyond, middle + 1, low), tl.where(beyond, high, middle)
    return low
