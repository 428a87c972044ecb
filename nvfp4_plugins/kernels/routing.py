"""Sorts the (token, expert) pairs into rows by expert, and sums the rows' results back into their tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launch
from .overlap import wait_for_inputs
from .sizes import next_power_of_2


class Routes(NamedTuple):
    """The (token, expert) pairs as rows sorted by expert, and their split into GEMM tiles. All tensors are int32."""

    offsets: Tensor
    """[experts + 1]: each expert's first row. Pairs whose id is out of range come after the last expert."""
    tokens: Tensor
    """[rows]: the token of each row."""
    rows: Tensor
    """[tokens, top_k]: each token's rows by ascending expert, with -1 for an id that is out of range."""
    slots: Tensor
    """[tokens, top_k]: for each entry of `rows`, its column in the router's ids and weights."""
    tiles: Tensor
    """[tiles, 3]: each GEMM tile's expert, its first row and the end of that expert's rows. Spare tiles are zero."""
    settings: launch.Settings
    """The GEMM's launch settings, whose BM is the number of rows in a tile."""


@triton.jit
def _load_ids(
    INDEX: tl.tensor, token: tl.tensor, count: int, E: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr
) -> tl.tensor:
    """Loads the tokens' expert ids. An id that is out of range becomes E, and padding of the block becomes E + 1."""
    slot = tl.arange(0, SLOTS)[None, :]
    inside = (token[:, None] < count) & (slot < TOP_K)
    ids = tl.load(INDEX + token[:, None] * TOP_K + slot, inside, 0).to(tl.int32)
    return tl.where(inside, tl.where((ids >= 0) & (ids < E), ids, E), E + 1)


@triton.jit
def write_tiles(TILES: tl.tensor, sizes: tl.tensor, ends: tl.tensor, most: int, BM: tl.constexpr) -> None:
    """Fills all `most` entries of `Routes.tiles`, given each expert's number of rows and their cumulative sum."""
    expert, tiles = tl.arange(0, sizes.shape[0]), tl.cdiv(sizes, BM)
    at = TILES + 3 * (tl.cumsum(tiles, 0) - tiles)
    for tile in range(tl.max(tiles)):
        tl.store(at + 3 * tile, expert, tile < tiles)
        tl.store(at + 3 * tile + 1, ends - sizes + tile * BM, tile < tiles)
        tl.store(at + 3 * tile + 2, ends, tile < tiles)
    for spare in range(3 * tl.sum(tiles), 3 * most, sizes.shape[0]):
        tl.store(TILES + spare + expert, 0, spare + expert < 3 * most)


@triton.jit
def _cut_tiles(
    INDEX: tl.tensor, TILES: tl.tensor, count: int, most: int,
    E: tl.constexpr, TOP_K: tl.constexpr, BM: tl.constexpr, SLOTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    BINS: tl.constexpr = max(32, next_power_of_2(E))
    sizes = tl.zeros((BINS,), tl.int32)
    for first in range(0, count, STEP):
        ids = tl.ravel(_load_ids(INDEX, first + tl.arange(0, STEP), count, E, TOP_K, SLOTS))
        sizes += tl.histogram(ids, BINS, mask=ids < E)
    write_tiles(TILES, sizes, tl.cumsum(sizes, 0), most, BM)


@triton.jit(do_not_specialize=["count", "most"])
def _route(
    INDEX: tl.tensor, OFFSETS: tl.tensor, TOKENS: tl.tensor, ROWS: tl.tensor, SLOT_OF: tl.tensor, TILES: tl.tensor,
    count: int, most: int, E: tl.constexpr, TOP_K: tl.constexpr, BM: tl.constexpr, SLOTS: tl.constexpr,
    STEP: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Builds the routes. Each expert has a program that reads all ids, so no program waits and no atomics are needed.

    The first program writes the tiles, and the last one takes the ids that are out of range.
    """
    wait_for_inputs(OVERLAP)
    expert = tl.program_id(0) - 1
    if expert < 0:
        _cut_tiles(INDEX, TILES, count, most, E, TOP_K, BM, SLOTS, STEP)
        return
    earlier = tl.zeros((STEP, SLOTS), tl.int32)
    for first in range(0, count, STEP):
        earlier += (_load_ids(INDEX, first + tl.arange(0, STEP), count, E, TOP_K, SLOTS) < expert).to(tl.int32)
    start = tl.sum(earlier)
    tl.store(OFFSETS + expert, start)

    for first in range(0, count, STEP):
        token = first + tl.arange(0, STEP)
        ids = _load_ids(INDEX, token, count, E, TOP_K, SLOTS)
        mine = (ids == expert).to(tl.int32)
        repeat, per_token = tl.cumsum(mine, 1) - mine, tl.sum(mine, 1)
        row = start + (tl.cumsum(per_token, 0) - per_token)[:, None] + repeat
        place = (token * TOP_K + tl.sum((ids < expert).to(tl.int32), 1))[:, None] + repeat
        tl.store(TOKENS + row, token[:, None], ids == expert)
        tl.store(ROWS + place, tl.where(expert < E, row, -1), ids == expert)
        tl.store(SLOT_OF + place, tl.arange(0, SLOTS)[None, :], ids == expert)
        start += tl.sum(per_token)


def empty_routes(count: int, top_k: int, experts: int, gemm: launch.Gemm, device: torch.device) -> Routes:
    """Allocates the routes of `count` tokens, with the launch settings that `gemm` chooses for them."""
    rows = count * top_k
    settings = gemm(rows, experts, device)
    # This upper bound on the number of tiles holds for any routing, so the CPU need not read the ids.
    used = min(rows, experts)
    most = used + (rows - used) // settings["BM"]
    sizes = (experts + 1,), (rows,), (count, top_k), (count, top_k), (most, 3)
    offsets, tokens, by_token, slots, tiles = (torch.empty(size, dtype=torch.int32, device=device) for size in sizes)
    return Routes(offsets, tokens, by_token, slots, tiles, settings)


def route(index: Tensor, experts: int, gemm: launch.Gemm) -> Routes:
    """Builds the routes of expert ids [tokens, top_k], tiled for `gemm`, in `reference.experts.route`'s order."""
    count, top_k = index.shape
    routes = empty_routes(count, top_k, experts, gemm, index.device)
    _route[(experts + 2,)](
        index, *routes[:5], count, len(routes.tiles), experts, top_k, routes.settings["BM"],
        **launch.route(count, top_k), **launch.overlap(index.device),
    )  # fmt: skip
    return routes


@triton.jit
def read_tile(TILES: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns one entry of `Routes.tiles`: the expert as int64, the first row, and the end of the expert's rows."""
    return tl.load(TILES + 3 * tile).to(tl.int64), tl.load(TILES + 3 * tile + 1), tl.load(TILES + 3 * tile + 2)


@triton.jit
def add_rows(
    total: tl.tensor, Y: tl.tensor, ROWS: tl.tensor, SLOT_OF: tl.tensor, WEIGHTS: tl.tensor, token: tl.tensor,
    n: tl.tensor, N: tl.constexpr, TOP_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds columns n of a token's rows of Y to FP32 `total`, times any routing weights, in `Routes.rows` order."""
    for rank in tl.static_range(TOP_K):
        row = tl.load(ROWS + token * TOP_K + rank).to(tl.int64)
        y = tl.load(Y + row * N + n, (n < N) & (row >= 0), 0.0).to(tl.float32)
        if WEIGHTS is not None:
            slot = tl.load(SLOT_OF + token * TOP_K + rank)
            y *= tl.load(WEIGHTS + token * TOP_K + slot, row >= 0, 0.0).to(tl.float32)
        total += y
    return total


@triton.jit
def _combine(
    Y: tl.tensor, ROWS: tl.tensor, SLOT_OF: tl.tensor, WEIGHTS: tl.tensor, START: tl.tensor, OUT: tl.tensor,
    N: tl.constexpr, TOP_K: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BN,), tl.float32) if START is None else tl.load(START + token * N + n, n < N)
    total = add_rows(total, Y, ROWS, SLOT_OF, WEIGHTS, token, n, N, TOP_K)
    tl.store(OUT + token * N + n, total.to(OUT.dtype.element_ty), n < N)


def combine(
    y: Tensor,
    rows: Tensor,
    slots: Tensor,
    weights: Tensor | None,
    start: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Sums each token's rows of y [rows, N] in FP32, times any `weights` [tokens, top_k]. Returns [tokens, N].

    `rows` and `slots` are as in `Routes`, and `rows` sets the order of the sum, which goes on from any FP32 `start`.
    """
    (count, top_k), n = rows.shape, y.shape[1]
    out = y.new_empty(count, n, dtype=dtype)
    grid = (count, triton.cdiv(n, 1024))
    _combine[grid](y, rows, slots, weights, start, out, n, top_k, 1024, enable_fp_fusion=False)
    return out
