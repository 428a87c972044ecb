"""Multi-head latent attention (MLA), under the names of its twins in `reference.latent`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...operands import LatentRotation
from ...reference.latent import expanded, split_up
from ...sequences import Sequences
from ..attention.backward import backward
from .attend import choose, decode, plan_for, prefill
from .heads import head_linear, into_cache


def attention(
    q: Tensor, latent: Tensor, up: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None = None
) -> None:
    """Writes causal attention over flat latents to `out`, in the absorbed form. See `reference.latent.attention`.

    If `lse` is given, FP32 [heads, tokens], it receives each softmax's log-sum-exp for the backward pass.
    """
    for_keys, for_values = split_up(up, q, latent)
    _, plain, rank = for_keys.shape
    absorbed, mixed = (q.new_empty(*q.shape[:2], size) for size in (latent.shape[1], rank))
    absorbed[..., rank:] = q[..., plain:]
    head_linear(q, for_keys.mT, absorbed)
    prefill(choose(latent, rank), absorbed, latent, sequences, scale, mixed, lse)
    head_linear(mixed, for_values, out)


def attention_backward(
    grad: Tensor, q: Tensor, latent: Tensor, up: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    """Returns the gradients of q, latent and up, each in its own dtype. See `reference.latent.attention_backward`.

    It uses the expanded form, which needs fewer multiplications. Heads are padded, because FlashAttention needs keys
    and values of the same size.
    """
    dtype, latent = latent.dtype, latent.bfloat16()
    (k, v), (_, plain, rank) = expanded(latent, up, q), split_up(up, q, latent)[0].shape
    size = max(k.shape[2], v.shape[2])
    padded = [x if x.shape[2] == size else pad(x, (0, size - x.shape[2])) for x in (grad, q, k, v, out)]
    d_q, d_k, d_v = backward(padded[0], padded[1], padded[2], padded[3], sequences, scale, padded[4], lse)
    d_both = torch.cat([d_k[..., :plain], d_v[..., : v.shape[2]]], 2).flatten(1)
    d_normed = d_both @ up if dtype == up.dtype else torch.mm(d_both, up, out_dtype=dtype)
    d_latent = torch.cat([d_normed, d_k[..., plain : k.shape[2]].sum(1, dtype=dtype)], 1)
    return d_q[..., : q.shape[2]], d_latent, d_both.T @ latent[:, :rank]


def paged_attention(
    q: Tensor, latent: Tensor, up: Tensor, cache: Tensor, slots: Tensor, sequences: Sequences,
    scale: float, out: Tensor, rotation: LatentRotation | None,
) -> None:  # fmt: skip
    """Writes the latents to the cache, and attends to the cache into `out`. See `reference.latent.paged_attention`.

    The launches depend on the sequences' lengths only through whether every sequence has one query.
    """
    (for_keys, for_values), rank = split_up(up, q, latent), up.shape[1]
    plan = plan_for(kernels := choose(cache, rank), sequences, q.shape[1], cache.shape[1])
    absorbed, mixed = (q.new_empty(*q.shape[:2], size) for size in (latent.shape[1], rank))
    into_cache(q, latent, absorbed, cache, slots, rank, rotation)
    head_linear(q, for_keys.mT, absorbed)
    if sequences.longest_query > 1:
        prefill(kernels, absorbed, cache, sequences, scale, mixed, None)
    decode(kernels, absorbed, cache, sequences, plan, scale, mixed)
    head_linear(mixed, for_values, out)
