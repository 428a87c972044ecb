"""Attention's backward pass on any GPU."""

import torch
from torch import Tensor

from ...sequences import Sequences


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor,
    window: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the gradients of q, k and v. They need not be batch-invariant, so this calls torch's FlashAttention."""
    starts, longest = sequences.query_starts, sequences.longest_query
    no_seed = q.new_zeros(2, dtype=torch.uint64)
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_backward(
        grad, q, k, v, out, lse, starts, starts, longest, longest, 0.0, True, no_seed, no_seed[0], scale=scale,
        **sides,
    )  # fmt: skip


def sinks_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Returns the sinks' gradient, FP32 [heads]. A sink scales the output down by its share of the softmax.

    `lse` already includes the sinks, so the other gradients need no correction for them.
    """
    return -((sinks.float()[:, None] - lse).exp() * (grad.float() * out).sum(2).T).sum(1)
