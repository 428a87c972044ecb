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
    """From each token's position and a `Rope` block's values, with the frequencies in FP32."""
    angles = (positions.reshape(-1, 1).float() * frequencies).double()
    return scaled(angles.cos(), scale).bfloat16(), scaled(angles.sin(), scale).bfloat16()


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def divided(x: Tensor, divisor: float) -> Tensor:
    return x if divisor == 1 else x / divisor


class Stream(NamedTuple):
    """The residual stream, with the last branch not yet added, so that a binding can fuse that with the next norm."""

    residual: Tensor
    branch: Any = None
    scale: float = 1.0

    def total(self) -> Tensor:
        return self.residual if self.branch is None else self.residual + scaled(self.branch, self.scale)


class Decoder(abc.ABC):
    """A binding lends the parameters and the KV cache by implementing the abstract methods.

    It may override others with fused kernels, which must round wherever the steps here do.
    Activations are BF16 [..., width], unless a method says otherwise.
    """

    waves: Waves
    int8_cache = False
    """Whether `attend` must get its heads as an 8-bit KV cache would give them."""

    @abc.abstractmethod
    def linear(self, block: Linear, x: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def norm(self, block: Norm, x: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def router(self, block: Router, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits of [tokens, width], from `router_logits`, and the router's bias if it has one."""

    @abc.abstractmethod
    def experts(self, block: Experts, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the chosen experts' outputs, as `ops.experts` defines it."""

    @abc.abstractmethod
    def attend(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Adds the keys and values to the cache and attends to it. All are [tokens, heads, head size]."""

    @abc.abstractmethod
    def recur(self, block: DeltaNet, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """`ops.delta_net` with the block's weights and cache."""

    def attend_latent(self, block: LatentAttention, q: Tensor, latent: Tensor) -> Tensor:
        """Adds `latent`, [tokens, cached size], to the cache and attends to it, with the weight of `block.kv_up`."""
        raise NotImplementedError(f"{type(self).__name__} has no latent attention")

    def all_heads(self, x: Tensor) -> Tensor:
        """From [tokens, the values of the heads that this binding holds]."""
        return x

    def layer(self, block: Layer, stream: Stream) -> Stream:
        (residual, x), mixer = self.add_and_norm(block.attention_norm, stream), block.attention
        if isinstance(mixer, DeltaNet):
            branch = self.delta_net(mixer, x)
        elif isinstance(mixer, LatentAttention):
            branch = self.latent_attention(mixer, x)
        else:
            branch = self.attention(mixer, x)
        return self.feed_forward(block, Stream(residual, branch, block.branch_scale))

    def feed_forward(self, block: Layer, stream: Stream) -> Stream:
        """A layer's second branch."""
        residual, x = self.add_and_norm(block.mlp_norm, stream)
        branch = self.moe(block.mlp, x) if isinstance(block.mlp, Moe) else self.mlp(block.mlp, x)
        return Stream(residual, branch, block.branch_scale)

    def add_and_norm(self, block: Norm, stream: Stream) -> tuple[Tensor, Tensor]:
        """The stream's total, and its norm."""
        residual = stream.total()
        return residual, self.norm(block, residual)

    def project(self, blocks: Sequence[Linear], x: Tensor) -> Sequence[Tensor]:
        """Several linears of one input."""
        return [self.linear(block, x) for block in blocks]

    def attention(self, block: Attention, x: Tensor) -> Tensor:
        projected = self.project((block.q, block.k, block.v), x.flatten(0, -2))
        q, k, v = (part.unflatten(1, (-1, block.head_size)) for part in projected)
        out = self.attend_and_gate(block, q, k, v) if block.gated else self.rotate_and_attend(block, q, k, v)
        return self.linear(block.output, out.view(*x.shape[:-1], -1))

    def attend_and_gate(self, block: Attention, queries_and_gates: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, gates = queries_and_gates[:, 0::2].contiguous(), queries_and_gates[:, 1::2]
        return self.rotate_and_attend(block, q, k, v).flatten(1) * self.all_heads(gates.sigmoid().flatten(1))

    def latent_attention(self, block: LatentAttention, x: Tensor) -> Tensor:
        q, compressed = self.project((block.q_down or block.q, block.kv_down), x.flatten(0, -2))
        if block.q_down and block.q_norm:
            q = self.linear(block.q, self.norm(block.q_norm, q))
        out = self.rotate_and_attend_latent(block, q.unflatten(1, (-1, block.head_size)), compressed)
        return self.linear(block.output, out.view(*x.shape[:-1], -1))

    def rotate_and_attend_latent(self, block: LatentAttention, q: Tensor, compressed: Tensor) -> Tensor:
        normed, key = self.norm(block.kv_norm, compressed[:, : block.rank]), compressed[:, block.rank :]
        return self.attend_latent(block, *rotate_latent(q, normed, key, *self.waves, block.interleaved))

    def delta_net(self, block: DeltaNet, x: Tensor) -> Tensor:
        projected = self.project(block.projections, x.flatten(0, -2))
        mixed, gates, b, a = _ungrouped(block, *projected) if block.grouped else projected
        out = self.norm(block.norm, self.recur(block, mixed, a, b)).flatten(1) * torch.nn.functional.silu(gates)
        return self.linear(block.output, self.all_heads(out).view(*x.shape[:-1], -1))

    def rotate_and_attend(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = self.limit_heads(block, q, k, v)
        heads = ops.rope(q, *self.waves), ops.rope(k, *self.waves), v
        return self.attend(block, *(ops.through_int8_cache(*heads) if self.int8_cache else heads))

    def limit_heads(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        """The norms of queries and keys, and then the clip."""
        q, k = (
            x if norm is None else self.norm(norm, x.reshape(len(x), -1, norm.width)).view(x.shape)
            for x, norm in ((q, block.q_norm), (k, block.k_norm))
        )
        return (q, k, v) if block.clip is None else [x.clamp(-block.clip, block.clip) for x in (q, k, v)]

    def mlp(self, block: Mlp, x: Tensor) -> Tensor:
        gate, up = self.project((block.gate, block.up), x)
        return self.linear(block.down, torch.nn.functional.silu(gate) * up)

    def moe(self, block: Moe, x: Tensor) -> Tensor:
        tokens, router = x.flatten(0, -2), block.router
        logits, bias = self.router(router, tokens)
        weights, index = ops.top_k(logits, router.top_k, router.renormalize, sigmoid_scores(router, bias))
        # The routed experts come last, so that a recomputation can stop before their second linear.
        shared, routed = self.shared_expert(block, tokens), self.experts(block.experts, tokens, index, weights)
        return (routed if shared is None else routed + shared).view(x.shape)

    def shared_expert(self, block: Moe, x: Tensor) -> Tensor | None:
        if block.shared is None:
            return None
        y = self.mlp(block.shared, x)
        return y if block.shared_gate is None else self.linear(block.shared_gate, x).sigmoid() * y


def _ungrouped(block: DeltaNet, wide: Tensor, narrow: Tensor) -> Sequence[Tensor]:
    size, group = block.head_size, block.heads // block.key_heads
    parts = wide.unflatten(1, (-1, 2 * (1 + group) * size)).split([size, size, group * size, group * size], 2)
    parts += narrow.unflatten(1, (-1, 2 * group)).chunk(2, 2)
    q, k, v, gates, b, a = (part.contiguous().flatten(1) for part in parts)
    return torch.cat([q, k, v], 1), gates, b, a


def centred_factor(weight: Tensor) -> Tensor:
    """What a zero-centred norm multiplies by. It is FP32, as BF16 would lose the weight's last bits."""
    return 1 + weight.bfloat16().float()


def router_logits(block: Router, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`bias` is that of a `biased` router."""
    return ops.linear(x, weight, bias, dtype=torch.float32 if block.scoring == "sigmoid" else torch.bfloat16)


def sigmoid_scores(block: Router, bias: Tensor | None) -> SigmoidScores | None:
    """What `ops.top_k` needs of a sigmoid router. None for a softmax."""
    if block.scoring != "sigmoid":
        return None
    return SigmoidScores(None if bias is None else bias.float(), *(block.groups or (1, 1)), block.scale)
