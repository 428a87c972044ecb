"""Latent attention, as in DeepSeek-V3, with the same bits over a whole sequence and over a paged cache.

A token's latent is [rank + rope]: its normed values, and then the rotated part of its key, which all heads share.
A query is [plain + rope]. `up` is transformers' `kv_b_proj.weight`, [heads * (plain + value size), rank].
"""

from typing import Any

import torch
from torch import Tensor

from ..errors import SettingError
from ..operands import LatentRotation
from ..sequences import Sequences
from .backend import backend, on_device
from .layout import deinterleaved
from .strict import gradient_dtype, rope

MAX_RANK = 512


def _run(name: str, first: Tensor, *rest: Any) -> Any:
    with on_device(first):
        return getattr(backend("latent", first.device), name)(first, *rest)


def _value_size(q: Tensor, latent: Tensor, up: Tensor) -> int:
    (_, heads, size), (rows, rank) = q.shape, up.shape
    plain = size - (latent.shape[1] - rank)
    if rows % heads or not 0 < plain < min(size, rows // heads) or rank > MAX_RANK:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, latent, up))
        raise SettingError(
            f"q, latent and up are {shapes}, not [T, heads, plain + rope], [T, rank + rope] and "
            f"[heads * (plain + value size), rank] with a rank of at most {MAX_RANK}"
        )
    return rows // heads - plain


def rotate_latent(
    q: Tensor, normed: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Applies RoPE. Returns the queries [tokens, heads, plain + rope] and the latents [tokens, rank + rope].

    Each latent joins a row of `normed`, [tokens, rank], with the rotated row of `key`, [tokens, rope].
    """
    plain, end = q.split([q.shape[2] - key.shape[1], key.shape[1]], 2)
    end, key = (rope(deinterleaved(x) if interleaved else x, cos, sin) for x in (end, key[:, None]))
    return torch.cat([plain.bfloat16(), end], 2), torch.cat([normed.bfloat16(), key[:, 0]], 1)


class _LatentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, latent: Tensor, up: Tensor, sequences: Sequences, scale: float, known: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.dtype, latent = gradient_dtype(latent), latent.bfloat16().contiguous()
        (tokens, heads, _), size = q.shape, _value_size(q, latent, up)
        out, lse = known or (q.new_empty(tokens, heads, size), q.new_empty(heads, tokens, dtype=torch.float32))
        if known is None:
            _run("attention", q, latent, up, sequences, scale, out, lse)
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, latent, up, out, lse)
        ctx.arguments = sequences, scale
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        q, latent, up, out, lse = ctx.saved_tensors
        if len(q) != len(latent):
            raise NotImplementedError("strict attention has no gradient through cached keys: pass use_cache=False")
        latent = latent.to(ctx.dtype)
        return *_run("attention_backward", grad.contiguous(), q, latent, up, *ctx.arguments, out, lse), None, None, None


def latent_attention(q: Tensor, latent: Tensor, up: Tensor, sequences: Sequences, scale: float) -> Tensor:
    """Causal attention over the flat results of `rotate_latent`, as [tokens, heads, value size]."""
    return latent_attention_and_lse(q, latent, up, sequences, scale)[0]


def latent_attention_and_lse(
    q: Tensor, latent: Tensor, up: Tensor, sequences: Sequences, scale: float,
    known: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Runs `latent_attention`, and also returns the FP32 log-sum-exps [heads, tokens] for the backward pass.

    Pass an earlier result for the same inputs as `known` to skip the forward computation.
    """
    q, up = (x.bfloat16().contiguous() for x in (q, up))
    return _LatentAttention.apply(q, latent, up, sequences, scale, known)


def paged_latent_attention(
    q: Tensor, latent: Tensor, up: Tensor, cache: Tensor, slots: Tensor, sequences: Sequences,
    scale: float, out: Tensor, rotation: LatentRotation | None = None,
) -> None:  # fmt: skip
    """Writes the latents to their slots in a cache of [pages, page size, rank + rope], then attends into `out`.

    `out` is [tokens, heads, value size], and slot -1 marks padding. With a `rotation`, q and latent come straight from
    their projections. All are BF16, and those two may be column ranges of one matrix.
    """
    if out.shape[1:] != (q.shape[1], _value_size(q, latent, up)) or cache.shape[2:] != latent.shape[1:]:
        shapes = " and ".join(str(tuple(x.shape)) for x in (out, cache))
        raise SettingError(f"out and cache are {shapes}, not [T, heads, value size] and [pages, page, rank + rope]")
    _run("paged_attention", q, latent, up, cache, slots, sequences, scale, out, rotation)
