"""Latent attention in its absorbed form, in which all heads attend to the cached latents themselves.

`up` is [heads * (plain + value size), rank]. A head's first rows would make its keys from a latent, and here take its
query into the latent's space. Its other rows make its output from the weighted sum of the latents.
"""

import torch
from torch import Tensor

from ..operands import LatentRotation
from ..sequences import Sequences
from . import strict


def split_up(up: Tensor, q: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
    """Splits `up` into the key projection [heads, plain, rank] and the value projection [heads, value size, rank]."""
    plain, by_head = q.shape[2] - (latent.shape[-1] - up.shape[1]), up.unflatten(0, (q.shape[1], -1))
    return by_head[:, :plain], by_head[:, plain:]


def expanded(latent: Tensor, up: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's keys and values, as [tokens, heads, size]."""
    rank, plain = up.shape[1], split_up(up, q, latent)[0].shape[1]
    both = (latent[:, :rank] @ up.T).unflatten(1, (q.shape[1], -1))
    return torch.cat([both[..., :plain], latent[:, None, rank:].expand(-1, q.shape[1], -1)], 2), both[..., plain:]


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("thk,hnk->thn", x.double(), weight.double()).float().bfloat16()


def _attend(q: Tensor, latent: Tensor, up: Tensor, scale: float) -> Tensor:
    """Computes attention for the last len(q) tokens of one sequence."""
    (for_keys, for_values), keys = split_up(up, q, latent), latent.double()[:, None]
    _, plain, rank = for_keys.shape
    q = torch.cat([_by_head(q[..., :plain], for_keys.mT), q[..., plain:]], 2)
    return _by_head(strict.attend(q.double(), keys, keys, scale)[..., :rank].float().bfloat16(), for_values)


def attention(
    q: Tensor, latent: Tensor, up: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None = None
) -> None:
    """Writes causal attention over flat latents to `out`, [tokens, heads, value size]. `lse` is not used."""
    out.zero_()
    for sequence, queries, count in strict.spans(sequences):
        out[queries] = _attend(q[queries], latent.narrow(0, int(sequences.keys[sequence]), count), up, scale)


def attention_backward(
    grad: Tensor, q: Tensor, latent: Tensor, up: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    """Gradients of q, latent and up, in the expanded form."""
    with torch.enable_grad():
        leaves = [x.detach().float().requires_grad_() for x in (latent, up)]
        k, v = expanded(leaves[0], leaves[1], q)
    d_q, *d_heads = strict.attention_backward(grad, q, k, v, sequences, scale, out, lse)
    return d_q, *torch.autograd.grad((k, v), leaves, d_heads)


def _rotate_ends(x: Tensor, rotation: LatentRotation) -> Tensor:
    plain, end = x.split([x.shape[2] - 2 * rotation.cos.shape[1], 2 * rotation.cos.shape[1]], 2)
    halves = torch.cat([end[..., 0::2], end[..., 1::2]], 2) if rotation.interleaved else end
    return torch.cat([plain, strict.rope(halves, rotation.cos, rotation.sin)], 2)


def paged_attention(
    q: Tensor, latent: Tensor, up: Tensor, cache: Tensor, slots: Tensor, sequences: Sequences,
    scale: float, out: Tensor, rotation: LatentRotation | None,
) -> None:  # fmt: skip
    """Applies any `rotation`, writes the latents to their cache slots, and attends to the cache into `out`."""
    if rotation is not None:
        q, latent, rank = _rotate_ends(q, rotation), _rotate_ends(latent[:, None], rotation)[:, 0], up.shape[1]
        latent[:, :rank] = strict.rms_norm(latent[:, :rank], rotation.norm, rotation.eps)
    live = (slots >= 0).nonzero().flatten()
    cache[slots[live] // cache.shape[1], slots[live] % cache.shape[1]] = latent[live]
    out.zero_()
    for sequence, queries, count in strict.spans(sequences):
        out[queries] = _attend(
            q[queries], strict.read_pages(cache, None, sequences.keys[sequence], 0, count), up, scale
        )
