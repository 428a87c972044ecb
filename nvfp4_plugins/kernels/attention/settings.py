"""Launch settings of the portable attention kernels. No setting changes a result's bits."""

import functools

import torch

from .. import launch
from ..launch import Settings
from ..sizes import next_power_of_2

HOPPER_HEAD_SIZE = 128
"""The only head size that the package `hopper` supports."""
FURTHER_PARTS = 4096
"""The most parts that a decode plan may add to the sequences' first parts, summed over all KV heads.

This many fill any GPU several times over, and the limit bounds decode's scratch memory.
"""


@functools.cache
def sm_count(device: torch.device) -> int:
    """Returns the GPU's number of SMs, or 4 on the CPU, where Triton's interpreter runs the kernels."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def _tiles(rows: int, group: int, stages: int, warps: int = 4) -> Settings:
    """BM is the number of (query, head) pairs in a tile. They all share one KV head."""
    return {"BM": max(rows, next_power_of_2(group)), "num_warps": warps, "num_stages": stages}


def prefill(group: int, head_size: int, paged: bool, device: torch.device) -> Settings:
    """Returns the prefill kernel's settings. `group` is the number of query heads per KV head."""
    if launch._is_hopper(device) and head_size <= 128:
        return _tiles(128, group, 5 if paged else 3, warps=8)  # the page lookup takes pipeline stages too
    return _tiles(64, group, 2 if head_size <= 128 else 1)


def decode(group: int, head_size: int, device: torch.device) -> Settings:
    """Returns the decode kernel's settings. `group` is the number of query heads per KV head."""
    if launch._is_hopper(device):
        return _tiles(16, group, 5 if head_size <= 128 else 2)
    return _tiles(16, group, 2 if head_size <= 128 else 1)


def merge(sequences: int) -> Settings:
    """Returns the settings of `merge_parts`. BH is the heads per program, and AHEAD the parts that it loads at once."""
    together, ahead = (1, 14) if sequences <= 16 else (4, 6) if sequences <= 64 else (16, 4)
    return {"BH": together, "AHEAD": ahead, "num_warps": 4}
