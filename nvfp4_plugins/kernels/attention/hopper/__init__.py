"""Faster attention kernels for Hopper and heads of 128. The forward ones have the bits of the portable kernels.

They are written in Gluon, Triton's lower level, where a kernel chooses its own layouts and barriers.
"""

from ....operands import KvCache
from .backward import backward
from .common import HEAD_SIZE
from .decode import decoder
from .prefill import prefill

__all__ = ["backward", "can_prefill", "decoder", "prefill"]


def can_prefill(cache: KvCache) -> bool:
    """Its copies take the cache as a matrix of BF16, with a key's heads in one row or in rows of their own."""
    page, key, head = cache.keys.stride(0), cache.keys.stride(-3), cache.keys.stride(-2)
    return cache.key_scales is None and key > 0 and key % HEAD_SIZE.value == head % HEAD_SIZE.value == page % key == 0
