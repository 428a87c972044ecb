"""Causal attention whose bits depend on a query and its keys alone. `softmax` has the order of its sums."""

from types import ModuleType

import torch
from torch import Tensor

from ...operands import KvCache, Rotation
from ...sequences import Sequences
from ..rowwise import rotate_into_cache
from .backward import backward, sinks_gradient
from .choice import hopper_kernels
from .decode import decode, decoder, plan_for
from .prefill import prefill
from .softmax import LOG2_E


def _hopper(q: Tensor, window: int | None, sinks: Tensor | None) -> ModuleType | None:
    return hopper_kernels(q) if window is None and sinks is None else None


def _prefill(
    q: Tensor, cache: KvCache, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None,
    window: int | None, sinks: Tensor | None,
) -> None:  # fmt: skip
    if (hopper := _hopper(q, window, sinks)) and hopper.can_prefill(cache):
        hopper.prefill(q, cache, sequences, scale * LOG2_E.value, out, lse)
    else:
        prefill(q, cache, sequences, scale * LOG2_E.value, out, lse, window, sinks)


def attention(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None = None,
    window: int | None = None, sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """Writes `out`, and the log of each softmax's sum to `lse` of [heads, tokens] for the backward pass."""
    _prefill(q, KvCache(k, v), sequences, scale, out, lse, window, sinks)


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor,
    window: int | None = None, sinks: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Hopper's kernel adds in any order. torch's has a fixed one for those who ask for deterministic algorithms."""
    hopper = None if torch.are_deterministic_algorithms_enabled() else _hopper(q, window, sinks)
    if hopper:
        return hopper.backward(grad, q, k, v, sequences, scale, out, lse)
    grads = backward(grad, q, k, v, sequences, scale, out, lse, window)
    return grads if sinks is None else (*grads, sinks_gradient(grad, out, lse, sinks))


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KvCache, slots: Tensor, sequences: Sequences,
    scale: float, out: Tensor, rotation: Rotation | None, window: int | None = None, sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """The launches depend on no length, but for whether every sequence has one query.

    So a CUDA graph serves any mix of decoding and prefill.
    """
    hopper, decoding = _hopper(q, window, sinks), q[: len(sequences.key_counts)]
    chosen = hopper.decoder(decoding, cache) if hopper else decoder(decoding, cache, window, sinks)
    plan = plan_for(sequences, cache, chosen)
    q = rotate_into_cache(q, k, v, cache, slots, rotation)
    if sequences.longest_query > 1:
        _prefill(q, cache, sequences, scale, out, None, window, sinks)
    decode(q, cache, sequences, chosen, plan, scale * LOG2_E.value, out)
