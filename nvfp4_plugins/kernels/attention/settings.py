"""Launch settings of the portable attention kernels. None changes a result's bits."""

import functools

import torch

from .. import launch
from ..launch import Settings
from ..sizes import next_power_of_2

HOPPER_HEAD_SIZE = 128
"""The package `hopper` is written for this head size alone."""
FURTHER_PARTS = 4096
"""Of all key heads together. So many fill any GPU several times over, and they bound decode's scratch memory."""


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def _tiles(rows: int, group: int, stages: int, warps: int = 4) -> Settings:
    """BM counts (query, head) pairs of one key head."""
    return {"BM": max(rows, next_power_of_2(group)), "num_warps": warps, "num_stages": stages}


def prefill(group: int, head_size: int, paged: bool, device: torch.device) -> Settings:
    if launch._is_hopper(device) and head_size <= 128:
        return _tiles(128, group, 5 if paged else 3, warps=8)  # looking a page up takes stages of its own
    return _tiles(64, group, 2 if head_size <= 128 else 1)


def decode(group: int, head_size: int, device: torch.device) -> Settings:
    if launch._is_hopper(device):
        return _tiles(16, group, 5 if head_size <= 128 else 2)
    return _tiles(16, group, 2 if head_size <= 128 else 1)


def merge(sequences: int) -> Settings:
    """BH counts a program's heads, and AHEAD the parts that it loads at once."""
    together, ahead = (1, 14) if sequences <= 16 else (4, 6) if sequences <= 64 else (16, 4)
    return {"BH": together, "AHEAD": ahead, "num_warps": 4}
