"""Attention's backward pass on any GPU."""

import torch
from torch import Tensor

from ...sequences import Sequences


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients need not be invariant, so this is the FlashAttention kernel that ships with torch."""
    starts, longest = sequences.query_starts, sequences.longest_query
    no_seed = q.new_zeros(2, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward(
        grad, q, k, v, out, lse, starts, starts, longest, longest, 0.0, True, no_seed, no_seed[0], scale=scale
    )
