"""Causal attention in which a query's output depends, bit for bit, only on that query and its keys and values.

`softmax` defines the order of the sums. The portable kernels run on any GPU, and `hopper` has faster ones.
"""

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
    """Writes causal attention over flat [tokens, heads, size] to `out`. See `reference.strict.attention`.

    If `lse` is given, FP32 [heads, tokens], it receives each softmax's log-sum-exp for the backward pass.
    """
    _prefill(q, KvCache(k, v), sequences, scale, out, lse, window, sinks)


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor,
    window: int | None = None, sinks: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Returns the gradients of q, k, v and any sinks, in their dtypes. See `reference.strict.attention_backward`.

    The Hopper kernel sums in no fixed order, so torch's kernel is used when deterministic algorithms are enabled.
    """
    if k.dtype == torch.float32:
        # Both kernels round each query head's part to BF16, and would round the parts' sum again.
        keys, values = (x.bfloat16().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        d_q, d_k, d_v, *rest = attention_backward(grad, q, keys, values, sequences, scale, out, lse, window, sinks)
        return d_q, *(x.unflatten(1, (k.shape[1], -1)).sum(2, dtype=k.dtype) for x in (d_k, d_v)), *rest
    hopper = None if torch.are_deterministic_algorithms_enabled() else _hopper(q, window, sinks)
    if hopper:
        return hopper.backward(grad, q, k, v, sequences, scale, out, lse)
    grads = backward(grad, q, k, v, sequences, scale, out, lse, window)
    return grads if sinks is None else (*grads, sinks_gradient(grad, out, lse, sinks))


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KvCache, slots: Tensor, sequences: Sequences,
    scale: float, out: Tensor, rotation: Rotation | None, window: int | None = None, sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """Writes k and v to the cache, and attends to the cache into `out`. See `reference.strict.paged_attention`.

    The launches depend on the sequences' lengths only through whether every sequence has one query, so one CUDA graph
    serves any mix of decode and prefill.
    """
    hopper, decoding = _hopper(q, window, sinks), q[: len(sequences.key_counts)]
    chosen = hopper.decoder(decoding, cache) if hopper else decoder(decoding, cache, window, sinks)
    plan = plan_for(sequences, cache, chosen)
    q = rotate_into_cache(q, k, v, cache, slots, rotation)
    if sequences.longest_query > 1:
        _prefill(q, cache, sequences, scale, out, None, window, sinks)
    decode(q, cache, sequences, chosen, plan, scale * LOG2_E.value, out)
