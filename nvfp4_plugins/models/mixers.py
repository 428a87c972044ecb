"""Runs attention and the delta net, which mix tokens, over a transformers batch and its cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..decoder.blocks import DeltaNet, LatentAttention
from ..operands import DeltaWeights
from ..ops.delta_net import delta_net
from ..sequences import Sequences
from . import states
from .recompute import KeptAttention

Attend = Callable[..., Tensor]
"""Computes attention from (block, q, k, v, transformers' cache). All tensors are [tokens, heads, head size].

For latent attention, k is the latent [tokens, cached size] and v is the weight that expands it. A block with sinks
passes them as a last argument.
"""

Recur = Callable[[DeltaNet, Tensor, Tensor, Tensor, DeltaWeights, Any], Tensor]
"""Computes `delta_net` from (block, x, a, b, weights, transformers' cache)."""


def attend(
    run: KeptAttention, batch: int, block: Any, q: Tensor, k: Tensor, v: Tensor, cache: Any, sinks: Tensor | None = None
) -> Tensor:
    """An `Attend` for `batch` rows, once its first two arguments are bound. It appends to any cache."""
    if cache is not None and isinstance(block, LatentAttention):
        parts = k[:, None].split([block.rank, block.rotated_size], 2)
        k = torch.cat(states.extend(cache, block.layer, batch, *parts), 2)[:, 0]
    elif cache is not None:
        k, v = states.extend(cache, block.layer, batch, k, v)
    return run(block, q, k, v, sinks)


def recur(
    sequences: Sequences,
    batch: int,
    block: DeltaNet,
    x: Tensor,
    a: Tensor,
    b: Tensor,
    weights: DeltaWeights,
    cache: Any,
) -> Tensor:
    """A `Recur` for `batch` rows, once its first two arguments are bound."""
    kept = None if cache is None else states.delta_cache(cache, block, sequences, batch, len(x) // batch)
    return delta_net(x, a, b, weights, block.head_size, sequences, kept)
