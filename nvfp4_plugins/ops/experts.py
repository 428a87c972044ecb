"""The expert layer as torch operators: with a backward pass for the learner, on packed weights for the sampler.

In shapes, T counts tokens, K the experts per token and E all experts. H is the hidden size and I the intermediate size.
FC1 is the gate and up projection, and FC2 the down projection.
"""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import SettingError
from ..format import PackedWeight, Weight, experts_and_rows, weight_from_parts, weight_parts
from ..operands import NO_EXTRAS, Clamp, ExpertExtras
from ..reference import experts as reference
from ..spec import ExecutionSpec
from .backend import backend, on_device
from .checksum import checksum
from .quantize import check_width, readable


def pack_weight(weight: Tensor, spec: ExecutionSpec) -> Weight:
    """Quantizes and tiles the weights [E, rows, columns] of whole experts. An unquantized spec gives a BF16 tensor."""
    if spec.weight_scale == "none":
        return weight.detach().bfloat16().contiguous()
    if not len(weight):
        return PackedWeight.empty(weight.shape, weight.device)
    with on_device(weight):
        return backend("quantize", weight.device).pack(readable(weight), spec.weight_scale, spec.four_over_six)


_packed_weights = WeakIdKeyDictionary()


def _among_ranks() -> bool:
    return torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1


def _pack_or_reuse(weight: Tensor, spec: ExecutionSpec) -> Weight:
    """Packs a weight, reusing the last result on the CPU, where a checksum is much cheaper than quantizing.

    The cache is keyed by content because optimizers write through `.data`. It is not used on a GPU, where both are one
    pass over the weight, nor with several ranks, where the cached copy would stay unsharded.
    """
    if _among_ranks() or not (weight.is_cpu and spec.quantized):
        return pack_weight(weight, spec)
    key = spec.weight_scale, spec.four_over_six, weight.shape, int(checksum(weight))
    if weight not in _packed_weights or _packed_weights[weight][0] != key:
        _packed_weights[weight] = key, pack_weight(weight, spec)
    return PackedWeight(*(part.clone() for part in _packed_weights[weight][1]))  # an operator's caller owns its outputs


@dataclasses.dataclass(frozen=True)
class PackedExperts:
    """One layer's experts as a sampler holds and runs them."""

    gate_up_proj: Weight
    down_proj: Weight
    spec: ExecutionSpec
    extras: ExpertExtras = NO_EXTRAS
    """Its biases are BF16 and contiguous."""

    def __call__(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Runs the layer without gradients on hidden [T, H] and routing [T, K], and returns [T, H]."""
        gate_up, down = weight_parts(self.gate_up_proj), weight_parts(self.down_proj)
        inputs = _inputs(hidden.detach(), top_k_index, top_k_weights.detach(), experts_and_rows(self.down_proj)[1])
        return _packed(*inputs, gate_up, down, self.spec.key, *self.extras).to(hidden.dtype)

    def by_slot(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Returns FC2's outputs as BF16 [T, K, H], for `combine`. Ids outside these experts get zeros."""
        inputs = _inputs(hidden, top_k_index, top_k_weights, experts_and_rows(self.down_proj)[1])
        return _call("by_slot", self.spec.key, *inputs, self.gate_up_proj, self.down_proj, extras=self.extras)

    def trace(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the output [T, H], FC1's [T * K, 2I] and FC2's [T * K, H], in `reference.experts.route`'s order."""
        inputs = _inputs(hidden, top_k_index, top_k_weights, experts_and_rows(self.down_proj)[1])
        return _call("forward", self.spec.key, *inputs, self.gate_up_proj, self.down_proj, extras=self.extras)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for weight in (self.gate_up_proj, self.down_proj) for part in weight_parts(weight))


def combine(
    by_slot: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    spec: ExecutionSpec,
    start: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Weights and sums the experts' outputs [T, K, H] into [T, H], in an order that is the same on any rank.

    The sum is in FP32, by ascending expert id. So one that is returned as FP32 can be the `start` of later experts'.
    """
    routing = top_k_index.contiguous(), top_k_weights.bfloat16().contiguous()
    with on_device(by_slot):
        return _implementation(by_slot, spec).combine_slots(by_slot, *routing, spec, start, dtype)


def pack_experts(
    gate_up_proj: Tensor, down_proj: Tensor, spec: ExecutionSpec, extras: ExpertExtras = NO_EXTRAS
) -> PackedExperts:
    """Quantizes one layer's experts, given in transformers' shapes [E, 2I, H] and [E, H, I].

    Raises SettingError for other shapes, or if a weight holds a NaN or an infinity.
    """
    check_shapes(gate_up_proj.shape, down_proj.shape)
    extras = _rounded_extras(extras, down_proj.shape, detach=True)
    packed = PackedExperts(pack_weight(gate_up_proj, spec), pack_weight(down_proj, spec), spec, extras)
    for name in ("gate_up_proj", "down_proj"):
        if not is_finite(getattr(packed, name)):
            raise SettingError(f"{name} holds a NaN or an infinity")
    return packed


def is_finite(weight: Weight) -> Tensor:
    """Returns a bool scalar on the weight's device. A packed weight shows non-finite input in its outer scales."""
    values = weight.outer_scale if isinstance(weight, PackedWeight) else weight
    return torch.stack(values.aminmax()).isfinite().all()


def experts(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
    *,
    weighted: bool = True,
) -> Tensor:
    """Runs one expert layer with autograd. The output equals that of `pack_experts` on the same weights, bit for bit.

    `hidden` and the result are [T, H], the routing is [T, K], and the weights are [E, 2I, H] and [E, H, I]. Raises
    SettingError for other shapes and for FP16 activations.

    With `weighted=False` the output leaves out routing weights that follow FC2, for another rank to apply in `combine`.
    The backward pass is still that of the weighted output, so that its gradient arrives without a further rounding.
    """
    check_shapes(gate_up_proj.shape, down_proj.shape)
    inputs = _inputs(hidden, top_k_index, top_k_weights, down_proj.shape[1])
    weights = gate_up_proj.bfloat16().contiguous(), down_proj.bfloat16().contiguous()
    in_halves = _may_recompute() and not _needs_fc2(spec)
    extras = _rounded_extras(extras, down_proj.shape)
    out, fc1, _, packed = _forward(*inputs, *weights, spec.key, in_halves, *extras)
    unweighted = not weighted and spec.router_weight == "after_fc2"
    if in_halves or unweighted:
        # torch.utils.checkpoint stops recomputing at the last saved tensor, so FC2, which saves none, runs only once.
        down = packed[len(packed) // 2 :] or [weights[1].detach()]
        bias = None if extras.down_bias is None else extras.down_bias.detach()
        factors = torch.ones_like(inputs[2]) if unweighted else inputs[2].detach()
        out = _second_half(out, fc1, inputs[1], factors, down, spec.key, bias, extras.clamp)
    return out.to(hidden.dtype)


def _may_recompute() -> bool:
    """Whether saved-tensor hooks are active, as they are in both passes of torch.utils.checkpoint."""
    return not torch.compiler.is_compiling() and torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _needs_fc2(spec: ExecutionSpec) -> bool:
    """Whether FC2's output must be saved, because the backward pass may use other operands than the forward pass."""
    return spec.backward == "original" or bool(spec.reference_only)


def check_shapes(gate_up: torch.Size, down: torch.Size) -> None:
    """Raises SettingError unless the shapes are [E, 2I, H] and [E, H, I], with sizes that NVFP4 supports."""
    if len(gate_up) != 3 or len(down) != 3 or tuple(gate_up) != (down[0], 2 * down[2], down[1]):
        raise SettingError(f"expert weights of {tuple(gate_up)} and {tuple(down)} are not [E, 2I, H] and [E, H, I]")
    check_width("the hidden size", down[1])
    check_width("the experts' intermediate size", down[2])


def _rounded_extras(extras: ExpertExtras, down: torch.Size, detach: bool = False) -> ExpertExtras:
    if extras.gate_up_bias is None and extras.down_bias is None:
        return extras
    shapes = [None if bias is None else tuple(bias.shape) for bias in extras[:2]]
    if shapes != (wanted := [(down[0], 2 * down[2]), (down[0], down[1])]):
        raise SettingError(f"the experts' biases are {shapes[0]} and {shapes[1]}, not {wanted[0]} and {wanted[1]}")
    first, second = ((b.detach() if detach else b).bfloat16().contiguous() for b in extras[:2] if b is not None)
    return ExpertExtras(first, second, extras.clamp)


def _extras(gate_up_bias: Tensor | None, down_bias: Tensor | None, clamp: Sequence[float] | None) -> ExpertExtras:
    """Rebuilds `ExpertExtras` from the flat arguments of a torch operator."""
    return ExpertExtras(gate_up_bias, down_bias, None if clamp is None else Clamp(*clamp))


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


def _call(name: str, key: str, first: Tensor, *rest: Weight | None, extras: ExpertExtras) -> Any:
    spec = ExecutionSpec.from_key(key)
    with on_device(first):
        return getattr(_implementation(first, spec), name)(first, *rest, spec, extras)


@torch.library.custom_op("nvfp4_plugins::packed_experts", mutates_args=())
def _packed(
    hidden: Tensor, index: Tensor, weights: Tensor, gate_up: list[Tensor], down: list[Tensor], spec: str,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, clamp: Sequence[float] | None,
) -> Tensor:  # fmt: skip
    matrices, extras = map(weight_from_parts, (gate_up, down)), _extras(gate_up_bias, down_bias, clamp)
    return _call("forward", spec, hidden, index, weights, *matrices, extras=extras)[0]


@_packed.register_fake
def _(hidden: Tensor, *unused: Any) -> Tensor:
    return torch.empty_like(hidden)


@torch.library.custom_op("nvfp4_plugins::experts", mutates_args=())
def _forward(
    hidden: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, spec: str, half: bool,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, clamp: Sequence[float] | None,
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:  # fmt: skip
    """Returns the outputs of the layer, FC1 and FC2, and the packed weights' parts.

    With `half`, only FC1 runs, and the layer's output is a placeholder for `_second_half`.
    """
    packed = [_pack_or_reuse(weight, ExecutionSpec.from_key(spec)) for weight in (gate_up, down)]
    parts = [part for weight in packed if isinstance(weight, PackedWeight) for part in weight]
    extras = _extras(gate_up_bias, down_bias, clamp)
    if half:
        fc1 = _call("first_linear", spec, hidden, index, packed[0], extras=extras)
        return torch.empty_like(hidden), fc1, down.new_empty(0), parts
    out, fc1, fc2 = _call("forward", spec, hidden, index, weights, *packed, extras=extras)
    return out, fc1, fc2, parts


@_forward.register_fake
def _(
    hidden: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, spec: str, half: bool, *extras: Any
) -> tuple[Any, ...]:
    fc1, fc2 = (hidden.new_empty(index.numel(), w.shape[1]) for w in (gate_up, down))
    packed = [PackedWeight.empty(w.shape, w.device) for w in (gate_up, down) if ExecutionSpec.from_key(spec).quantized]
    return torch.empty_like(hidden), fc1, down.new_empty(0) if half else fc2, [part for w in packed for part in w]


@torch.library.custom_op("nvfp4_plugins::experts_second_half", mutates_args=())
def _second_half(
    unset: Tensor, fc1: Tensor, index: Tensor, weights: Tensor, down: list[Tensor], spec: str,
    bias: Tensor | None, clamp: Sequence[float] | None,
) -> Tensor:  # fmt: skip
    """Runs FC2 and saves nothing. Its gradient goes to the placeholder `unset`, so `_forward` does the whole
    backward.
    """
    return _call(
        "second_linear", spec, fc1, index, weights, weight_from_parts(down), extras=_extras(None, bias, clamp)
    )[0]


@_second_half.register_fake
def _(unset: Tensor, *unused: Any) -> Tensor:
    return torch.empty_like(unset)


@torch.library.custom_op("nvfp4_plugins::experts_backward", mutates_args=())
def _backward(
    grad: Tensor, hidden: Tensor, index: Tensor, weights: Tensor, fc1: Tensor, fc2: Tensor | None, parts: list[Tensor],
    spec: str, gate_up_bias: Tensor | None, down_bias: Tensor | None, clamp: Sequence[float] | None,
) -> list[Tensor]:  # fmt: skip
    gate_up, down = weight_from_parts(parts[: len(parts) // 2]), weight_from_parts(parts[len(parts) // 2 :])
    extras = _extras(gate_up_bias, down_bias, clamp)
    return _call("backward", spec, grad, hidden, index, weights, gate_up, down, fc1, fc2, extras=extras)


@_backward.register_fake
def _(
    grad: Tensor, hidden: Tensor, index: Tensor, weights: Tensor, fc1: Tensor, fc2: Tensor | None, parts: list[Tensor],
    spec: str, *extras: Any,
) -> list[Tensor]:  # fmt: skip
    experts, width, inner = len(parts[0]), hidden.shape[1], fc1.shape[1] // 2
    d_gate_up, d_down = grad.new_empty(experts, 2 * inner, width), grad.new_empty(experts, width, inner)
    d_biases = [torch.empty_like(bias) for bias in extras[:2] if bias is not None]
    return [torch.empty_like(hidden), torch.empty_like(weights), d_gate_up, d_down, *d_biases]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    (hidden, index, weights, *parameters, ctx.spec, half), (*biases, ctx.clamp) = inputs[:-3], inputs[-3:]
    _, fc1, fc2, packed = output
    needs_fc2 = _needs_fc2(ExecutionSpec.from_key(ctx.spec))
    # With several ranks, save the parameters, which FSDP reshards: packed copies would stay unsharded until the
    # backward pass. Under activation checkpointing they are recomputed instead, so they can be saved.
    reuse = packed and not needs_fc2 and (half or not _among_ranks())
    matrices = packed if reuse else parameters
    ctx.save_for_backward(hidden, index, weights, fc1, fc2 if needs_fc2 else None, *matrices, *biases)
    ctx.mark_non_differentiable(fc1, fc2, *packed)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grads = _backward(grad.contiguous(), *saved[:5], list(saved[5:-2]), ctx.spec, *saved[-2:], ctx.clamp)
    return grads[0], None, *grads[1:4], None, None, *(grads[4:] or (None, None)), None


def _hand_on(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return grad, None, None, None, [None] * len(ctx.needs_input_grad[4]), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
_second_half.register_autograd(_hand_on)
