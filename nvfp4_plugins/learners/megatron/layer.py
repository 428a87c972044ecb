"""Runs the strict decoder on one of Megatron's layers.

Each rank computes its own tokens with whole weights, so no sum of the forward pass crosses ranks. Only attention and
the experts exchange activations.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...decoder import forward
from ...decoder.blocks import Attention, DeltaNet, Experts, LatentAttention, Layer, Linear, Norm, Router
from ...decoder.forward import Decoder, Stream, Waves
from ...models.recompute import KeptAttention
from ...operands import DeltaWeights
from ...ops import strict as ops
from ...ops.delta_net import delta_net
from ...plugins.hookspecs import Strict
from .dispatch import across_ranks, tokens_per_expert
from .experts import LINEARS, expert_weights, with_stacks
from .tokens import Tokens
from .weights import Shards, layer_weights


@dataclasses.dataclass(frozen=True)
class Pass:
    """What the layers share during one micro-batch's forward pass, and its recomputation."""

    strict: Strict
    tensor_group: Any
    tokens: Tokens
    waves: Waves
    attention: KeptAttention


def owners(module: nn.Module) -> list[nn.Module]:
    """Returns the submodules that hold parameters, in the order in which Megatron all-gathers those."""
    return [part for part in module.modules() if part._parameters]


def parameters(module: nn.Module) -> dict[str, Tensor]:
    """Returns a module's parameters by name, once DDP has all-gathered them.

    DDP waits for an overlapped all-gather in forward hooks, so this calls each of the `owners`. Their forward must have
    been replaced by one that does nothing.
    """
    for owner in owners(module):
        owner()
    return dict(module.named_parameters())


def rms_norm(block: Norm, x: Tensor, weight: Tensor) -> Tensor:
    """Applies the strict RMSNorm to x [..., width]. A zero-centred norm multiplies by 1 + weight."""
    return ops.rms_norm(x, forward.centred_factor(weight) if block.centred else weight, block.eps, block.centred)


def run_layer(block: Layer, module: Any, shared: Pass, recomputed: bool, hidden: Tensor) -> Tensor:
    """Runs one decoder layer. `hidden` and the result are [this rank's length, batch, width]."""
    return _Layer(block, module, shared, recomputed, hidden.shape[1]).layer(block, Stream(hidden)).total()


class _Carry(torch.autograd.Function):
    """Returns its first input, and makes the backward pass visit the second, with a gradient of 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, carried: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = carried.shape, carried.dtype
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, grad.new_zeros(ctx.shape, dtype=ctx.dtype)


class _Layer(Decoder):
    def __init__(self, block: Layer, module: Any, shared: Pass, recomputed: bool, batch: int) -> None:
        self._module, self._pass, self._recomputed, self._batch = module, shared, recomputed, batch
        self._weights = dict(layer_weights(block, Shards(parameters(module), shared.tensor_group)))
        self.waves, self.int8_cache = shared.waves, shared.strict.spec.kv_cache == "int8"

    def linear(self, block: Linear, x: Tensor) -> Tensor:
        weight, *bias = self._weights[block]
        return ops.linear(x, weight, bias[0] if bias else None)

    def norm(self, block: Norm, x: Tensor) -> Tensor:
        return rms_norm(block, x, *self._weights[block])

    def router(self, block: Router, x: Tensor) -> tuple[Tensor, Tensor | None]:
        router, logits = self._module.mlp.router, forward.router_logits(block, x, *self._weights[block])
        has_losses = router.config.moe_z_loss_coeff or router.is_aux_loss_enabled()
        if has_losses and router.training and torch.is_grad_enabled():
            # Megatron attaches its router's losses to the routing weights that it returns. Only the losses are used.
            logits = _Carry.apply(logits, router.routing(logits.float().view(-1, self._batch, block.experts))[0])
        return logits, router.expert_bias

    def experts(self, block: Experts, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        moe, (experts, spec) = self._module.mlp, self._pass.strict
        if moe.router.expert_bias is not None and torch.is_grad_enabled():
            # Megatron updates the bias from these counts. Only their ratios matter, so a recomputation does no harm.
            moe.router.local_tokens_per_expert += tokens_per_expert(index, block.count)
        groups = [expert_weights(moe, projection) for projection in LINEARS]
        own = functools.partial(experts, self._module.layer_number - 1)

        def local(*inputs: Tensor, **options: bool) -> Tensor:
            # Activation checkpointing saves no stack anyway, and `with_stacks` would displace its hooks.
            if self._recomputed:
                return own(*inputs, *map(torch.stack, groups), **options)
            return with_stacks(functools.partial(own, *inputs, **options), groups)

        return across_ranks(local, x, index, weights, block.count, moe.ep_group, spec)

    def attend(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        tokens = self._pass.tokens
        return tokens.to_tokens(self._pass.attention(block, *map(tokens.to_heads, (q, k, v)))).contiguous()

    def attend_latent(self, block: LatentAttention, q: Tensor, latent: Tensor) -> Tensor:
        tokens = self._pass.tokens
        inputs = (
            tokens.to_heads(q),
            tokens.to_heads(latent[:, None])[:, 0],
            tokens.own_heads(*self._weights[block.kv_up]),
        )
        return tokens.to_tokens(self._pass.attention(block, *inputs)).contiguous()

    def recur(self, block: DeltaNet, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        tokens, (taps,) = self._pass.tokens, self._weights[block.convolution]
        sizes = [heads * block.head_size for heads in (block.key_heads, block.key_heads, block.heads)]
        taps = torch.cat([*map(tokens.own_heads, taps[:, 0].split(sizes))])
        weights = DeltaWeights(taps, *map(tokens.own_heads, self._weights[block]))
        x = torch.cat([*map(tokens.to_heads, x.split(sizes, 1))], 1)
        a, b = map(tokens.to_heads, (a, b))
        return tokens.to_tokens(delta_net(x, a, b, weights, block.head_size, tokens.sequences))
