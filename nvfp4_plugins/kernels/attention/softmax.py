"""The order of attention's sums, which every forward kernel keeps, so that a query's bits depend on its keys alone.

Keys are taken in tiles and segments that count from the start of their sequence. Each segment gets a softmax of
its own, and segments merge in ascending order. So one program can walk them all, or several can share them.
Tiles beyond a query's position change nothing. The softmax's sum is a product with ones, because the tensor
cores add in one order for every tile shape and `tl.sum` does not.
"""

import triton
import triton.language as tl

from ...sequences import KEY_TILE

TILE = tl.constexpr(KEY_TILE)
SHORT, SHORT_SEGMENTS, LONG = tl.constexpr(512), tl.constexpr(16), tl.constexpr(1024)
"""The sizes of segments. The first few are short, so that a short sequence still spreads over several programs."""
NO_SCORE = tl.constexpr(-1e30)
LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)


@triton.jit
def first_key(segment: tl.tensor) -> tl.tensor:
    return tl.maximum(segment - SHORT_SEGMENTS, 0) * (LONG - SHORT) + segment * SHORT


@triton.jit
def segments(keys: tl.tensor) -> tl.tensor:
    EARLY: tl.constexpr = SHORT * SHORT_SEGMENTS
    return (tl.minimum(keys, EARLY) + SHORT - 1) // SHORT + (tl.maximum(keys - EARLY, 0) + LONG - 1) // LONG


@triton.jit
def merge_weights(top: tl.tensor, new_top: tl.tensor) -> tuple[tl.tensor, ...]:
    both = tl.maximum(top, new_top)
    return both, tl.exp2(top - both), tl.exp2(new_top - both)


@triton.jit
def merge(
    top: tl.tensor, total: tl.tensor, acc: tl.tensor, new_top: tl.tensor, new_total: tl.tensor, new_acc: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Adds a segment to those before it. Each has its rows' largest scores, their sums and their weighted values."""
    both, old, new = merge_weights(top, new_top)
    return both, total * old + new_total * new, acc * old[:, None] + new_acc * new[:, None]


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.where(total == 0, 1.0, total))


@triton.jit
def normalize(total: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return (acc * reciprocal(total)[:, None]).to(tl.bfloat16)


@triton.jit
def find_sequence(TILE_ENDS: tl.tensor, sequences: int, tile: tl.tensor) -> tl.tensor:
    """The sequence that a tile of queries belongs to, from `Sequences.tile_ends`."""
    low, high = tile * 0, tile * 0 + sequences - 1
    while low < high:
        middle = (low + high) // 2
        beyond = tl.load(TILE_ENDS + middle) <= tile
        low, high = tl.where(beyond, middle + 1, low), tl.where(beyond, high, middle)
    return low
