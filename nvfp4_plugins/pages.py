"""The 8-bit KV cache in an engine's pages.

The engine allocates and counts a BF16 cache with narrower heads, and moves whole pages only. Within a page, one head's
keys are the codes of all its tokens and then their scales, and so are its values.
"""

import torch
from torch import Tensor

_ALIGNMENT = 16
"""Of a token's codes, in bytes."""


def stored_head_size(head_size: int) -> int:
    """The BF16 values whose bytes hold one token's codes and scale."""
    return -(-head_size // _ALIGNMENT) * _ALIGNMENT // 2 + 1


def codes_and_scales(stored: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """Views [..., heads, BF16 values] as INT8 [..., tokens, heads, head size] and BF16 [..., tokens, heads]."""
    tokens = stored.shape[-1] // stored_head_size(head_size)
    codes = stored[..., :-tokens].view(torch.int8).unflatten(-1, (tokens, -1))[..., :head_size]
    return codes.transpose(-3, -2), stored[..., -tokens:].mT
