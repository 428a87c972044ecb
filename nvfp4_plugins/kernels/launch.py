"""Tile shapes and other launch settings, as plain functions of the problem's size.

No setting changes a result's bits. The token count only chooses among a few shapes, which limits how many variants
Triton compiles.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..format import TILE_ROWS, TILE_VALUES
from .sizes import ceil_div, next_power_of_2

Settings = dict[str, Any]
Tile = tuple[int, int, int, int, int]
Gemm = Callable[[int, int, torch.device], Settings]
"""A function that returns a grouped GEMM's settings, given the number of rows, the number of experts and the GPU."""

_HOPPER_SMS = 132
# The dense linear's tiles on Hopper, smallest first. Each is (BM, BN, BK, warps, stages).
_FEW_ROWS = (16, 16, 512, 2, 3), (16, 64, 256, 4, 4)
_SOME_ROWS = (64, 32, 256, 4, 4), (64, 64, 128, 4, 6), (64, 128, 128, 4, 4), (128, 128, 64, 8, 6)
_FEW_COLUMNS = (16, 32, 256, 4, 4), *_SOME_ROWS
_MANY_WAVES = (16, 128, 128, 4, 4), (64, 128, 128, 4, 4), (128, 128, 64, 4, 4), (128, 256, 64, 8, 4)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    """The tile shapes were tuned on Hopper. Other GPUs get shapes that fit in 96 KiB of shared memory."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _tiles(bm: int, bn: int, bk: int, warps: int, stages: int) -> Settings:
    return {"BM": bm, "BN": bn, "BK": bk, "num_warps": warps, "num_stages": stages}


def overlap(device: torch.device) -> Settings:
    """Returns the settings for a kernel that calls `overlap.wait_for_inputs`. Only Hopper overlaps launches."""
    return {"OVERLAP": True, "launch_pdl": True} if _is_hopper(device) else {"OVERLAP": False}


def rows(count: int, width: int) -> tuple[tuple[int], Settings]:
    """Returns the grid and settings for a kernel whose programs hold whole rows of a [count, width] matrix."""
    padded = max(64, next_power_of_2(width))
    per_program = max(1, 1024 // padded)
    # A few rows are fastest when spread over many threads. Many rows are fastest with the least communication between
    # warps.
    per_warp = 1024 if count > 2048 else 128 if padded == 1024 and count <= 1024 else 256
    warps = min(16, per_program * padded // per_warp)
    settings = {"ROWS": per_program, "WIDTH": padded, "num_warps": warps, "enable_fp_fusion": False}
    return (ceil_div(count, per_program),), settings


def pack(width: int) -> Settings:
    """Returns the settings of `quantize.pack`. A thread handles one block of 16 in each of at most four steps."""
    tiles = max(1, next_power_of_2(width) // (4 * TILE_VALUES))
    count = min(8, max(2, 32 // tiles), 128 // tiles)
    return {"ROWS": count, "TILES": tiles, "num_warps": tiles * count // 8, "enable_fp_fusion": False}


def unpack() -> Settings:
    """Returns the settings of `quantize.unpack`."""
    return {"ROWS": 16, "TILES": 4, "num_warps": 4}


def heads(count: int, query_heads: int) -> Settings:
    """Returns the settings of `rowwise.rotate_into_cache` for `count` tokens. BH is the query heads per program."""
    return {"BH": min(8, next_power_of_2(query_heads)), "num_warps": 4 if count <= 2048 else 1}


def top_k() -> Settings:
    """Returns the settings of `router.top_k`."""
    return {"ROWS": 1, "num_warps": 1}


def top_k_and_route(count: int) -> Settings | None:
    """Returns the settings of the single-program router for `count` tokens, or None if two kernels are faster."""
    tokens = 1 if count == 1 else 8
    return {"ROWS": tokens, "num_warps": tokens} if count <= tokens else None


def route(count: int, top_k: int) -> Settings:
    """Returns the settings of `routing.route` for `count` tokens, of which a program reads STEP at a time."""
    step, warps = (64, 4) if count <= 64 else (256, 8) if count <= 512 else (1024, 16)
    return {"SLOTS": next_power_of_2(top_k), "STEP": step, "num_warps": warps}


def packed_gemm(rows: int, experts: int, device: torch.device) -> Settings:
    """Returns the settings of the GEMM on packed weights. BM grows with the mean number of rows per expert."""
    load = rows / experts
    if not _is_hopper(device):
        return _tiles(16 if load <= 16 else 64, TILE_ROWS, 64, 4, 4)
    return _tiles(16 if load <= 10 else 32 if load <= 24 else 64 if load <= 96 else 128, TILE_ROWS, 64, 4, 4)


def native_gemm(rows: int, experts: int, device: torch.device) -> Settings:
    """Returns the settings of the FP4 GEMM. They are not tuned, because no GPU has run them.

    `tensor_cores.find_fault` must cover every shape that this returns.
    """
    return _tiles(64 if rows / experts <= 96 else 128, TILE_ROWS, 128, 4, 4)


def grouped_gemm(rows: int, experts: int, device: torch.device) -> Settings:
    """Returns the settings of the BF16 grouped GEMM. BM grows with the mean number of rows per expert."""
    load = rows / experts
    if load <= 8:
        return _tiles(16, 64, 128, 4, 4)
    if load <= 24:
        return _tiles(32, 128, 128, 4, 3)
    if load <= 48 or not _is_hopper(device):
        return _tiles(64, 128, 64, 4, 4)
    return _tiles(128, 256, 64, 8, 4)


def uses_tma(device: torch.device) -> bool:
    """Returns whether the backward GEMMs use TMA on this GPU."""
    return _is_hopper(device)


def weight_gradient(device: torch.device) -> Settings:
    """Returns the settings of the weight gradient's GEMM.

    Loading the token indices takes pipeline stages of its own, so five stages keep three tiles in flight.
    """
    return _tiles(128, 256, 64, 8, 5) if _is_hopper(device) else _tiles(64, 128, 64, 4, 5)


def head_linear(rows: int) -> Settings:
    """Returns the settings of `latent.heads.head_linear` for `rows` tokens."""
    return _tiles(16 if rows <= 16 else 64, 64, 64, 4, 4) if rows <= 512 else _tiles(128, 128, 64, 8, 3)


def linear(rows: int, n: int, k: int, device: torch.device) -> Settings:
    """Returns the settings of the dense GEMM of [rows, k] with a weight of [n, k]."""
    if not _is_hopper(device):
        narrow = rows * n <= 1 << 19 and n <= 8192
        return (_tiles(64, 32, 128, 4, 3) if narrow else _tiles(64, 128, 64, 4, 4)) | {"PREFETCH": False}
    # Choose the smallest tile whose programs all run in one wave.
    tiles: Iterable[Tile] = _FEW_ROWS if rows <= 16 else _FEW_COLUMNS if n <= 256 else _SOME_ROWS
    fitting = (tile for tile in tiles if ceil_div(rows, tile[0]) * ceil_div(n, tile[1]) <= _HOPPER_SMS)
    many = next(tile for tile in _MANY_WAVES if rows <= tile[0] or tile is _MANY_WAVES[-1])
    tile = next(fitting, many)
    # Programs with 16 rows mostly wait for memory, so they prefetch all their weights at once if L2 has room.
    return _tiles(*tile) | {"PREFETCH": tile[0] == 16 and n * k <= 1 << 24}
