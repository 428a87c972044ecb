"""Causal attention whose bits depend on a query and its keys alone. `softmax` has the order of its sums."""

import torch
from torch import Tensor

from ...operands import KvCache, Rotation
from ...sequences import Sequences
from ..rowwise import rotate_into_cache
from .backward import backward
from .choice import hopper_kernels
from .decode import decode, decoder, plan_for
from .prefill import prefill
from .softmax import LOG2_E


def _prefill(q: Tensor, cache: KvCache, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None) -> None:
    hopper = hopper_kernels(q)
    run = hopper.prefill if hopper and hopper.can_prefill(cache) else prefill
    run(q, cache, sequences, scale * LOG2_E.value, out, lse)


def attention(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None = None
) -> None:
    """Writes `out`, and the log of each softmax's sum to `lse` of [heads, tokens] for the backward pass."""
    _prefill(q, KvCache(k, v), sequences, scale, out, lse)


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Hopper's kernel adds in any order. torch's has a fixed one for those who ask for deterministic algorithms."""
    hopper = None if torch.are_deterministic_algorithms_enabled() else hopper_kernels(q)
    return (hopper.backward if hopper else backward)(grad, q, k, v, sequences, scale, out, lse)


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KvCache, slots: Tensor, sequences: Sequences,
    scale: float, out: Tensor, rotation: Rotation | None,
) -> None:  # fmt: skip
    """The launches depend on no length, but for whether every sequence has one query.

    So a CUDA graph serves any mix of decoding and prefill.
    """
    hopper = hopper_kernels(q)
    chosen = (hopper.decoder if hopper else decoder)(q[: len(sequences.key_counts)], cache)
    plan = plan_for(sequences, cache, chosen)
    q = rotate_into_cache(q, k, v, cache, slots, rotation)
    if sequences.longest_query > 1:
        _prefill(q, cache, sequences, scale, out, None)
    decode(q, cache, sequences, chosen, plan, scale * LOG2_E.value, out)
