"""Faster attention kernels for Hopper and a head size of 128. The forward ones match the portable ones bit for bit.

They are written in Gluon, Triton's lower-level language, in which a kernel chooses its own layouts and barriers.
"""

from ....operands import KvCache
from .backward import backward
from .common import HEAD_SIZE
from .decode import decoder
from .prefill import prefill

__all__ = ["backward", "can_prefill", "decoder", "prefill"]


def can_prefill(cache: KvCache) -> bool:
    """Returns whether `prefill` can read this cache.

    Its TMA copies view the cache as one BF16 matrix, in which a token's heads share a row or each have their own.
    """
    page, key, head = cache.keys.stride(0), cache.keys.stride(-3), cache.keys.stride(-2)
    return cache.key_scales is None and key > 0 and key % HEAD_SIZE.value == head % HEAD_SIZE.value == page % key == 0
