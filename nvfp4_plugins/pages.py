"""The layout of the 8-bit KV cache within an inference engine's pages.

The engine allocates what it takes for a BF16 cache with narrower heads, and only ever moves whole pages. Within a page,
a head's keys are stored as the codes of all tokens followed by their scales. Its values are stored likewise.
"""

import torch
from torch import Tensor

_ALIGNMENT = 16
"""Each token's codes are padded to a multiple of this many bytes."""


def stored_head_size(head_size: int) -> int:
    """Returns the head size to report to the engine: the number of BF16 values that fit a token's codes and scale."""
    return -(-head_size // _ALIGNMENT) * _ALIGNMENT // 2 + 1


def codes_and_scales(stored: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """Views [..., heads, BF16 values] as INT8 [..., tokens, heads, head size] and BF16 [..., tokens, heads]."""
    tokens = stored.shape[-1] // stored_head_size(head_size)
    codes = stored[..., :-tokens].view(torch.int8).unflatten(-1, (tokens, -1))[..., :head_size]
    return codes.transpose(-3, -2), stored[..., -tokens:].mT
