"""Reads Megatron's parameters as the whole tensors that a description's blocks name, with gradients.

Megatron fuses neighbouring linears, and splits them over the tensor-parallel ranks. Transformer Engine also moves a
norm's weight into the linear that follows it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor

from ...decoder.blocks import Attention, Block, DeltaNet, LatentAttention, Layer, Linear, Mlp, Moe
from ...errors import SettingError

Weights = Iterator[tuple[Block, tuple[Tensor, ...]]]
"""Each block with its tensors, in the order of `Block.tensors`."""


def mismatch(difference: str) -> SettingError:
    """Returns the error for a Megatron model that differs from its description in the given way."""
    return SettingError(
        f"Megatron's model {difference}, so strict alignment cannot run it: "
        "remove the overrides that change the model, or use alignment=experts"
    )


class _Gather(torch.autograd.Function):
    """All-gathers the shards into one stack. Each rank uses all of them on its own tokens, so gradients are summed."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: Any) -> Tensor:
        ctx.group, shards = group, shard.new_empty(group.size(), *shard.shape)
        torch.distributed.all_gather_into_tensor(shards.flatten(0, 1), shard.contiguous(), group)
        return shards

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # This moves as many bytes as a reduce-scatter in BF16, but rounds only once.
        return all_to_all(ctx.group, grad.contiguous()).sum(0), None


class Shards:
    """This rank's parameters by name. Reading one is a collective call of the tensor-parallel `group`."""

    def __init__(self, parameters: Mapping[str, Tensor], group: Any, prefix: str = "") -> None:
        self.unread, self._group, self._prefix = dict(parameters), group, prefix
        self.replicated: list[Tensor] = []
        """The parameters read so far that are replicated on every rank."""

    def whole(self, shape: Sequence[int], *names: str) -> Tensor:
        """All-gathers the parameter with the first of these names that exists. Raises `SettingError` on a mismatch."""
        shards, dim = self._shards(shape, names)
        return shards.movedim(0, dim).reshape(shape)

    def sections(self, rows: Sequence[int], rest: Sequence[int], name: str) -> list[Tensor]:
        """Splits a fused parameter into whole tensors of [rows[i], *rest]. Every shard holds a slice of each."""
        shards, _ = self._shards((sum(rows), *rest), [name])
        return [part.flatten(0, 1) for part in shards.split([count // len(shards) for count in rows], 1)]

    def _shards(self, shape: Sequence[int], names: Sequence[str]) -> tuple[Tensor, int]:
        """Returns the parameter as [shards, *a shard's shape], and the dimension along which it is sharded."""
        if (name := next((name for name in names if name in self.unread), None)) is None:
            raise mismatch(f"lacks {self._prefix}{names[0]}")
        own, ranks = self.unread.pop(name), self._group.size()
        if own.shape == tuple(shape):
            self.replicated.append(own)
            return own[None], 0
        for dim in range(own.dim()):
            if (*own.shape[:dim], own.shape[dim] * ranks, *own.shape[dim + 1 :]) == tuple(shape):
                return _Gather.apply(own, self._group), dim
        raise mismatch(f"has {self._prefix}{name} of {tuple(own.shape)} where config.json gives {tuple(shape)}")


def layer_weights(block: Layer, shards: Shards) -> Weights:
    """Yields the whole weights of a `TransformerLayer` by block, except the routed experts and the router's bias."""
    fused = (f"self_attention.{linear}.layer_norm_weight" for linear in ("linear_qkv", "in_proj"))
    yield _plain(block.attention_norm, shards, "input_layernorm.weight", *fused)
    yield from _MIXERS[type(block.attention)](block.attention, shards)
    yield _plain(block.mlp_norm, shards, "pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
    yield from _moe(block.mlp, shards) if isinstance(block.mlp, Moe) else _mlp(block.mlp, shards, "mlp")


def _plain(block: Block, shards: Shards, *names: str) -> tuple[Block, tuple[Tensor]]:
    if isinstance(block, Linear) and block.bias:
        raise mismatch(f"lacks the bias of {block.name}")
    return block, (shards.whole(block.tensors()["weight"], *names),)


def _attention(block: Attention, shards: Shards) -> Weights:
    linears, heads = (block.q, block.k, block.v), block.heads // block.kv_heads

    def split(kind: str, *rest: int) -> Sequence[Tensor]:
        """Splits the fused QKV, in which each KV head comes after its query heads and their gates."""
        fused = shards.whole((sum(linear.outputs for linear in linears), *rest), f"self_attention.linear_qkv.{kind}")
        fused = fused.view(block.kv_heads, -1, block.head_size, *rest)
        q, k, v = fused.split([fused.shape[1] - 2, 1, 1], 1)
        q = q.unflatten(1, (-1, heads)).transpose(1, 2)
        return [part.reshape(-1, *rest) for part in (q, k, v)]

    parts = [split("weight", block.q.inputs), *([split("bias")] if block.q.bias else [])]
    yield from zip(linears, zip(*parts))
    yield _plain(block.output, shards, "self_attention.linear_proj.weight")
    for norm, name in ((block.q_norm, "q_layernorm"), (block.k_norm, "k_layernorm")):
        if norm:
            yield _plain(norm, shards, f"self_attention.{name}.weight")


def _latent_attention(block: LatentAttention, shards: Shards) -> Weights:
    parts: dict[str, Block | None] = {
        "linear_q_down_proj": block.q_down,
        "linear_q_up_proj": block.q,
        "linear_kv_down_proj": block.kv_down,
        "linear_kv_up_proj": block.kv_up,
        "linear_proj": block.output,
    }
    yield from (_plain(part, shards, f"self_attention.{name}.weight") for name, part in parts.items() if part)
    for name, norm in (("q", block.q_norm), ("kv", block.kv_norm)):
        if norm:
            fused = f"self_attention.linear_{name}_up_proj.layer_norm_weight"
            yield _plain(norm, shards, f"self_attention.{name}_layernorm.weight", fused)


def _delta_net(block: DeltaNet, shards: Shards) -> Weights:
    keys, values, heads = block.key_heads * block.head_size, block.heads * block.head_size, block.heads
    rows, width = [keys, keys, values, values, heads, heads], block.output.outputs
    parts = shards.sections(rows, [width], "self_attention.in_proj.weight")
    if block.grouped:
        parts = [part.unflatten(0, (block.key_heads, -1)) for part in parts]
        parts = [torch.cat(some, 1).flatten(0, 1) for some in (parts[:4], parts[4:])]
    else:
        parts = [torch.cat(parts[:3]), *parts[3:]]
    yield from zip(block.projections, zip(parts))
    taps = shards.sections(rows[:3], [1, block.convolution.taps], "self_attention.conv1d.weight")
    yield block.convolution, (torch.cat(taps),)
    yield block, tuple(shards.whole(shape, f"self_attention.{name}") for name, shape in block.tensors().items())
    # Megatron stores this norm zero-centred too. Adding 1 rounds as in Megatron-Bridge's export to the sampler.
    yield block.norm, (shards.whole([block.head_size], "self_attention.out_norm.weight") + 1,)
    yield _plain(block.output, shards, "self_attention.out_proj.weight")


def _mlp(block: Mlp, shards: Shards, path: str) -> Weights:
    parts = shards.sections([block.gate.outputs] * 2, [block.gate.inputs], f"{path}.linear_fc1.weight")
    yield from zip((block.gate, block.up), zip(parts))
    yield _plain(block.down, shards, f"{path}.linear_fc2.weight")


def _moe(block: Moe, shards: Shards) -> Weights:
    yield _plain(block.router, shards, "mlp.router.weight")
    if block.shared:
        yield from _mlp(block.shared, shards, "mlp.shared_experts")
    if block.shared_gate:
        yield _plain(block.shared_gate, shards, "mlp.shared_experts.gate_weight")


_MIXERS: dict[type[Block], Any] = {Attention: _attention, LatentAttention: _latent_attention, DeltaNet: _delta_net}
