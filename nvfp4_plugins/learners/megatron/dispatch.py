"""Expert parallelism that is bit-identical to one rank: expert outputs return unsummed to the token's own rank."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor

from ...ops.experts import combine
from ...spec import ExecutionSpec
from .tokens import Rows

Local = Callable[..., Tensor]
"""Runs `ops.experts` on this rank's experts, whose ids start at 0. It takes (x, index, weights), and `weighted`."""


def tokens_per_expert(index: Tensor, experts: int) -> Tensor:
    """Counts each expert's ids in `index`, as int64 [experts]. Unlike `bincount`, this does not wait for the GPU."""
    ids = index.flatten().long()
    return ids.new_zeros(experts).scatter_add_(0, ids, torch.ones_like(ids))


def across_ranks(
    local: Local, x: Tensor, index: Tensor, weights: Tensor, experts: int, group: Any, spec: ExecutionSpec
) -> Tensor:
    """Computes `ops.experts` where each rank of `group` holds an equal range of the experts. All ranks must call it.

    `x` and the result are [tokens, width]. `index` and `weights` are [tokens, top-k].
    """
    if (ranks := group.size()) == 1:
        return local(x, index, weights)
    outgoing = tokens_per_expert(index, experts)
    incoming = all_to_all(group, outgoing)
    sent, received = torch.stack([outgoing, incoming]).view(2, ranks, -1).sum(2).tolist()
    order = index.flatten().argsort(stable=True)
    inverse = order.argsort()

    rows = all_to_all(group, Rows.apply(x, order, inverse, index.shape[1]), received, sent)
    ids = torch.arange(experts, device=x.device) % (experts // ranks)
    ids = ids.repeat_interleave(incoming, output_size=len(rows))[:, None]
    factors = all_to_all(group, Rows.apply(weights.reshape(-1, 1), order, inverse), received, sent)
    outputs = Rows.apply(all_to_all(group, local(rows, ids, factors, weighted=False), sent, received), inverse, order)
    return _Combine.apply(outputs.view(*index.shape, -1), index, weights.detach(), spec)


class _Combine(torch.autograd.Function):
    """Weights and adds each token's outputs. The experts' ranks apply the weights to the gradient, as one rank does."""

    @staticmethod
    def forward(ctx: Any, by_slot: Tensor, index: Tensor, weights: Tensor, spec: ExecutionSpec) -> Tensor:
        ctx.shape = by_slot.shape
        return combine(by_slot, index, weights, spec)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[:, None].expand(ctx.shape), None, None, None
