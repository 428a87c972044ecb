"""The expert layer as torch operators: with a backward pass for the learner, on packed weights for the sampler."""

import dataclasses
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import SettingError
from ..format import PackedWeight, Weight, experts_and_rows, weight_from_parts, weight_parts
from ..reference import experts as reference
from ..spec import ExecutionSpec
from .backend import backend, on_device
from .checksum import checksum
from .quantize import check_width, readable


def pack_weight(weight: Tensor, spec: ExecutionSpec) -> Weight:
    """Any number of whole experts, [E, N, K], as the spec stores them."""
    if spec.weight_scale == "none":
        return weight.detach().bfloat16().contiguous()
    if not len(weight):
        return PackedWeight.empty(weight.shape, weight.device)
    with on_device(weight):
        return backend("quantize", weight.device).pack(readable(weight), spec.weight_scale, spec.four_over_six)


_packed_weights = WeakIdKeyDictionary()


def _pack_or_reuse(weight: Tensor, spec: ExecutionSpec) -> Weight:
    """On the CPU a checksum costs a small part of quantizing. On a GPU both are one pass over the weight.

    The key is the content, as optimizers write through `.data`. Among several ranks the copy would stay unsharded.
    """
    sharded = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    if sharded or not (weight.is_cpu and spec.quantized):
        return pack_weight(weight, spec)
    key = spec.weight_scale, spec.four_over_six, weight.shape, int(checksum(weight))
    if weight not in _packed_weights or _packed_weights[weight][0] != key:
        _packed_weights[weight] = key, pack_weight(weight, spec)
    return _packed_weights[weight][1]


@dataclasses.dataclass(frozen=True)
class PackedExperts:
    """One layer's experts as a sampler holds and runs them."""

    gate_up_proj: Weight
    down_proj: Weight
    spec: ExecutionSpec

    def __call__(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down = weight_parts(self.gate_up_proj), weight_parts(self.down_proj)
        inputs = _inputs(hidden.detach(), top_k_index, top_k_weights.detach(), experts_and_rows(self.down_proj)[1])
        return _packed(*inputs, gate_up, down, self.spec.key).to(hidden.dtype)

    def by_slot(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """FC2's outputs as [T, K, H], for `combine`. An id outside these experts gets zeros."""
        inputs = _inputs(hidden, top_k_index, top_k_weights, experts_and_rows(self.down_proj)[1])
        return _call("by_slot", self.spec.key, *inputs, self.gate_up_proj, self.down_proj)

    def trace(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, with FC1's and FC2's for the rows of `reference.experts.route`."""
        inputs = _inputs(hidden, top_k_index, top_k_weights, experts_and_rows(self.down_proj)[1])
        return _call("forward", self.spec.key, *inputs, self.gate_up_proj, self.down_proj)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for weight in (self.gate_up_proj, self.down_proj) for part in weight_parts(weight))


def combine(by_slot: Tensor, top_k_index: Tensor, top_k_weights: Tensor, spec: ExecutionSpec) -> Tensor:
    """The layer's output from its experts', wherever each of those ran."""
    return _call("combine_slots", spec.key, by_slot, top_k_index.contiguous(), top_k_weights.bfloat16().contiguous())


def pack_experts(gate_up_proj: Tensor, down_proj: Tensor, spec: ExecutionSpec) -> PackedExperts:
    """Quantizes one layer's experts, given in transformers' shapes [E, 2I, H] and [E, H, I]."""
    check_shapes(gate_up_proj.shape, down_proj.shape)
    packed = PackedExperts(pack_weight(gate_up_proj, spec), pack_weight(down_proj, spec), spec)
    for name in ("gate_up_proj", "down_proj"):
        if not is_finite(getattr(packed, name)):
            raise SettingError(f"{name} holds a NaN or an infinity")
    return packed


def is_finite(weight: Weight) -> Tensor:
    values = weight.outer_scale if isinstance(weight, PackedWeight) else weight
    return torch.stack(values.aminmax()).isfinite().all()


def experts(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    spec: ExecutionSpec,
) -> Tensor:
    """One expert layer, differentiable, with the bits that `pack_experts` of the same weights gives."""
    check_shapes(gate_up_proj.shape, down_proj.shape)
    inputs = _inputs(hidden, top_k_index, top_k_weights, down_proj.shape[1])
    weights = gate_up_proj.bfloat16().contiguous(), down_proj.bfloat16().contiguous()
    return _forward(*inputs, *weights, spec.key)[0].to(hidden.dtype)


def check_shapes(gate_up: torch.Size, down: torch.Size) -> None:
    if len(gate_up) != 3 or len(down) != 3 or tuple(gate_up) != (down[0], 2 * down[2], down[1]):
        raise SettingError(f"expert weights of {tuple(gate_up)} and {tuple(down)} are not [E, 2I, H] and [E, H, I]")
    check_width("the hidden size", down[1])
    check_width("the experts' intermediate size", down[2])


def _inputs(hidden: Tensor, index: Tensor, weights: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    if hidden.dtype == torch.float16:
        raise SettingError("the experts got FP16 activations: run the model in BF16")
    if index.dim() != 2 or index.shape != weights.shape or hidden.shape != (index.shape[0], width):
        shapes = ", ".join(str(tuple(x.shape)) for x in (hidden, index, weights))
        raise SettingError(f"hidden, top_k_index and top_k_weights are {shapes}, not [T, {width}], [T, K] and [T, K]")
    if index.dtype not in (torch.int32, torch.int64):
        raise SettingError(f"top_k_index is {index.dtype}, not int32 or int64")
    return hidden.bfloat16().contiguous(), index.contiguous(), weights.bfloat16().contiguous()


def _implementation(hidden: Tensor, spec: ExecutionSpec) -> ModuleType:
    return reference if spec.reference_only or not len(hidden) else backend("experts", hidden.device)


def _call(name: str, key: str, first: Tensor, *rest: Weight) -> Any:
    spec = ExecutionSpec.from_key(key)
    with on_device(first):
        return getattr(_implementation(first, spec), name)(first, *rest, spec)


@torch.library.custom_op("nvfp4_plugins::packed_experts", mutates_args=())
def _packed(
    hidden: Tensor, index: Tensor, weights: Tensor, gate_up: list[Tensor], down: list[Tensor], spec: str
) -> Tensor:
    return _call("forward", spec, hidden, index, weights, weight_from_parts(gate_up), weight_from_parts(down))[0]


@_packed.register_fake
def _(hidden: Tensor, *unused: Any) -> Tensor:
    return torch.empty_like(hidden)


@torch.library.custom_op("nvfp4_plugins::experts", mutates_args=())
def _forward(
    hidden: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, spec: str
) -> tuple[Tensor, Tensor, Tensor]:
    packed = (_pack_or_reuse(weight, ExecutionSpec.from_key(spec)) for weight in (gate_up, down))
    return _call("forward", spec, hidden, index, weights, *packed)


@_forward.register_fake
def _(hidden: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, spec: str) -> tuple[Tensor, ...]:
    return torch.empty_like(hidden), *(hidden.new_empty(index.numel(), w.shape[1]) for w in (gate_up, down))


@torch.library.custom_op("nvfp4_plugins::experts_backward", mutates_args=())
def _backward(grad: Tensor, saved: list[Tensor], spec: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _call("backward", spec, grad, *saved)


@_backward.register_fake
def _(grad: Tensor, saved: list[Tensor], spec: str) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(saved[i]) for i in (0, 2, 3, 4))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    # The parameters themselves, which FSDP frees and gathers again. A packed copy would stay unsharded.
    ctx.save_for_backward(*inputs[:-1], *output[1:])
    ctx.spec = inputs[-1]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    d_hidden, d_weights, d_gate_up, d_down = _backward(grad.contiguous(), list(ctx.saved_tensors), ctx.spec)
    return d_hidden, None, d_weights, d_gate_up, d_down, None


_forward.register_autograd(_differentiate, setup_context=_save)
