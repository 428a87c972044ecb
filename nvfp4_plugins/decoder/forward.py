"""The forward pass of a description, for learner and sampler alike. Every step is batch-invariant.

Elementwise steps use torch's own operations, whose result for one value does not depend on the others.
"""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..operands import SigmoidScores
from ..ops import strict as ops
from ..ops.latent import rotate_latent
from .blocks import Attention, DeltaNet, Experts, LatentAttention, Layer, Linear, Mlp, Moe, Norm, Router

Waves = tuple[Tensor, Tensor]
"""RoPE's cosines and sines, as BF16 [tokens, frequencies]."""


def waves(positions: Tensor, frequencies: Tensor, scale: float) -> Waves:
    """Computes RoPE's cosines and sines from the tokens' positions and a `Rope` block's FP32 frequencies and scale."""
    angles = (positions.reshape(-1, 1).float() * frequencies).double()
    return scaled(angles.cos(), scale).bfloat16(), scaled(angles.sin(), scale).bfloat16()


def scaled(x: Tensor, factor: float) -> Tensor:
    """Returns x * factor, without launching a kernel if the factor is 1."""
    return x if factor == 1 else x * factor


def divided(x: Tensor, divisor: float) -> Tensor:
    """Returns x / divisor, without launching a kernel if the divisor is 1."""
    return x if divisor == 1 else x / divisor


class Stream(NamedTuple):
    """The residual stream with its last branch not yet added, so that a `Decoder` can fuse the add with the norm."""

    residual: Tensor
    branch: Any = None
    scale: float = 1.0

    def total(self) -> Tensor:
        """Returns `residual + branch * scale`."""
        return self.residual if self.branch is None else self.residual + scaled(self.branch, self.scale)


class Decoder(abc.ABC):
    """The forward pass of each block. Learner and sampler subclass it to supply their parameters and KV cache.

    A subclass may override other methods with fused kernels, which must round wherever the steps here do. Activations
    are BF16 [..., width], unless a method says otherwise.
    """

    waves: Waves
    int8_cache = False
    """Whether to round the heads before `attend` as an 8-bit KV cache would, so that a learner matches its sampler."""

    @abc.abstractmethod
    def linear(self, block: Linear, x: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def norm(self, block: Norm, x: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def router(self, block: Router, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the `router_logits` [tokens, experts] of x [tokens, width], and the score bias if there is one."""

    @abc.abstractmethod
    def experts(self, block: Experts, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the chosen experts' outputs, as `ops.experts` defines it."""

    @abc.abstractmethod
    def attend(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Adds the keys and values to the cache and attends to it. All are [tokens, heads, head size]."""

    @abc.abstractmethod
    def recur(self, block: DeltaNet, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Runs `ops.delta_net` with the block's weights and cache, and returns [tokens, heads, head size]."""

    def attend_latent(self, block: LatentAttention, q: Tensor, latent: Tensor) -> Tensor:
        """Adds `latent`, [tokens, cached size], to the cache and attends to it, with the weight of `block.kv_up`."""
        raise NotImplementedError(f"{type(self).__name__} has no latent attention")

    def all_heads(self, x: Tensor) -> Tensor:
        """Gathers [tokens, local heads * head size] from all tensor-parallel ranks. By default all heads are local."""
        return x

    def layer(self, block: Layer, stream: Stream) -> Stream:
        """Runs one decoder layer. The MLP's output is left as the returned stream's pending branch."""
        (residual, x), mixer = self.add_and_norm(block.attention_norm, stream), block.attention
        if isinstance(mixer, DeltaNet):
            branch = self.delta_net(mixer, x)
        elif isinstance(mixer, LatentAttention):
            branch = self.latent_attention(mixer, x)
        else:
            branch = self.attention(mixer, x)
        return self.feed_forward(block, Stream(residual, branch, block.branch_scale))

    def feed_forward(self, block: Layer, stream: Stream) -> Stream:
        """Runs a layer's second half: the norm, and then the MLP or the MoE layer."""
        residual, x = self.add_and_norm(block.mlp_norm, stream)
        branch = self.moe(block.mlp, x) if isinstance(block.mlp, Moe) else self.mlp(block.mlp, x)
        return Stream(residual, branch, block.branch_scale)

    def add_and_norm(self, block: Norm, stream: Stream) -> tuple[Tensor, Tensor]:
        """Adds the pending branch to the residual, and returns that sum and its norm."""
        residual = stream.total()
        return residual, self.norm(block, residual)

    def project(self, blocks: Sequence[Linear], x: Tensor) -> Sequence[Tensor]:
        """Applies several linear layers to one input. A subclass may fuse them into one matmul."""
        return [self.linear(block, x) for block in blocks]

    def attention(self, block: Attention, x: Tensor) -> Tensor:
        """Runs attention from the QKV projections through the output projection."""
        projected = self.project((block.q, block.k, block.v), x.flatten(0, -2))
        q, k, v = (part.unflatten(1, (-1, block.head_size)) for part in projected)
        out = self.attend_and_gate(block, q, k, v) if block.gated else self.rotate_and_attend(block, q, k, v)
        return self.linear(block.output, out.view(*x.shape[:-1], -1))

    def attend_and_gate(self, block: Attention, queries_and_gates: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Runs gated attention. Along the head dimension, each head's query is followed by its gate."""
        q, gates = queries_and_gates[:, 0::2].contiguous(), queries_and_gates[:, 1::2]
        return self.rotate_and_attend(block, q, k, v).flatten(1) * self.all_heads(gates.sigmoid().flatten(1))

    def latent_attention(self, block: LatentAttention, x: Tensor) -> Tensor:
        """Runs latent attention from the input projections through the output projection."""
        q, compressed = self.project((block.q_down or block.q, block.kv_down), x.flatten(0, -2))
        if block.q_down and block.q_norm:
            q = self.linear(block.q, self.norm(block.q_norm, q))
        out = self.rotate_and_attend_latent(block, q.unflatten(1, (-1, block.head_size)), compressed)
        return self.linear(block.output, out.view(*x.shape[:-1], -1))

    def rotate_and_attend_latent(self, block: LatentAttention, q: Tensor, compressed: Tensor) -> Tensor:
        """Splits `kv_down`'s output into latent and key, applies the norm and RoPE, and attends."""
        normed, key = self.norm(block.kv_norm, compressed[:, : block.rank]), compressed[:, block.rank :]
        return self.attend_latent(block, *rotate_latent(q, normed, key, *self.waves, block.interleaved))

    def delta_net(self, block: DeltaNet, x: Tensor) -> Tensor:
        """Runs a gated delta net from the input projections through the output projection."""
        projected = self.project(block.projections, x.flatten(0, -2))
        mixed, gates, b, a = _ungrouped(block, *projected) if block.grouped else projected
        out = self.norm(block.norm, self.recur(block, mixed, a, b)).flatten(1) * torch.nn.functional.silu(gates)
        return self.linear(block.output, self.all_heads(out).view(*x.shape[:-1], -1))

    def rotate_and_attend(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Applies the QK norms, the clip, RoPE and any cache rounding to [tokens, heads, head size], and attends."""
        q, k, v = self.limit_heads(block, q, k, v)
        heads = ops.rope(q, *self.waves), ops.rope(k, *self.waves), v
        return self.attend(block, *(ops.through_int8_cache(*heads) if self.int8_cache else heads))

    def limit_heads(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        """Applies the block's query and key norms, and then its clip, where it has them."""
        q, k = (
            x if norm is None else self.norm(norm, x.reshape(len(x), -1, norm.width)).view(x.shape)
            for x, norm in ((q, block.q_norm), (k, block.k_norm))
        )
        return (q, k, v) if block.clip is None else [x.clamp(-block.clip, block.clip) for x in (q, k, v)]

    def mlp(self, block: Mlp, x: Tensor) -> Tensor:
        gate, up = self.project((block.gate, block.up), x)
        return self.linear(block.down, torch.nn.functional.silu(gate) * up)

    def moe(self, block: Moe, x: Tensor) -> Tensor:
        """Routes the tokens, and adds the routed experts' output to the shared expert's."""
        tokens, router = x.flatten(0, -2), block.router
        logits, bias = self.router(router, tokens)
        weights, index = ops.top_k(logits, router.top_k, router.renormalize, sigmoid_scores(router, bias))
        # The routed experts run last, so that activation checkpointing need not recompute their down projection.
        shared, routed = self.shared_expert(block, tokens), self.experts(block.experts, tokens, index, weights)
        return (routed if shared is None else routed + shared).view(x.shape)

    def shared_expert(self, block: Moe, x: Tensor) -> Tensor | None:
        """Returns the shared expert's output, scaled by its gate if it has one, or None without a shared expert."""
        if block.shared is None:
            return None
        y = self.mlp(block.shared, x)
        return y if block.shared_gate is None else self.linear(block.shared_gate, x).sigmoid() * y


def _ungrouped(block: DeltaNet, wide: Tensor, narrow: Tensor) -> Sequence[Tensor]:
    """Reorders projections that are grouped by key head into (qkv, output gates, b, a)."""
    size, group = block.head_size, block.heads // block.key_heads
    parts = wide.unflatten(1, (-1, 2 * (1 + group) * size)).split([size, size, group * size, group * size], 2)
    parts += narrow.unflatten(1, (-1, 2 * group)).chunk(2, 2)
    q, k, v, gates, b, a = (part.contiguous().flatten(1) for part in parts)
    return torch.cat([q, k, v], 1), gates, b, a


def centred_factor(weight: Tensor) -> Tensor:
    """Returns a zero-centred norm's factor, 1 + weight. It is FP32 because BF16 would lose the weight's low bits."""
    return 1 + weight.bfloat16().float()


def router_logits(block: Router, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes [tokens, experts] logits: FP32 for a sigmoid router, else BF16. `bias` is that of a `biased` router."""
    return ops.linear(x, weight, bias, dtype=torch.float32 if block.scoring == "sigmoid" else torch.bfloat16)


def sigmoid_scores(block: Router, bias: Tensor | None) -> SigmoidScores | None:
    """Returns the `sigmoid` argument of `ops.top_k` for a router, which is None for a softmax router."""
    if block.scoring != "sigmoid":
        return None
    return SigmoidScores(None if bias is None else bias.float(), *(block.groups or (1, 1)), block.scale)
