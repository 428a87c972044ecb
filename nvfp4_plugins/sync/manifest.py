"""What a sampler must hold of a model: each tensor's name, shape and type. Sender and receiver both follow it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..format import PackedWeight, named_parts
from ..models.experts import is_gpt_oss, shapes
from ..models.layout import checkpoint_names, find_experts, layer_count, tied_head
from ..models.unused import Unused
from ..spec import ExecutionSpec


class Dense(NamedTuple):
    """A tensor other than the routed experts' matrices."""

    source: str
    """Its name in the transformers model."""
    shape: tuple[int, ...]
    dtype: torch.dtype


class Experts(NamedTuple):
    """One layer's routed experts."""

    source: str
    """Their module's name in the transformers model."""
    experts: int
    hidden: int
    inner: int
    spec: ExecutionSpec

    def matrix_shape(self, projection: str) -> tuple[int, int]:
        """Returns the unquantized shape of one expert's `gate_proj`, `up_proj`, `gate_up_proj` or `down_proj`."""
        if projection == "down_proj":
            return self.hidden, self.inner
        return self.inner * (2 if projection == "gate_up_proj" else 1), self.hidden

    def empty_parts(self, projection: str, device: torch.device | None = None) -> dict[str, Tensor]:
        """Allocates the tensors that hold one projection of all these experts, and returns them by part name."""
        shape = self.experts, *self.matrix_shape(projection)
        if self.spec.quantized:
            return named_parts(PackedWeight.empty(shape, device))
        return named_parts(torch.empty(shape, dtype=torch.bfloat16, device=device))


class Manifest:
    """Lists a transformers model's tensors. The model may be on the meta device, and no reference to it is kept."""

    def __init__(self, model: Any, spec: ExecutionSpec) -> None:
        self.spec, count = spec, layer_count(model.config)
        self.layers: dict[int, Experts] = {}
        for index, (name, module) in sorted(find_experts(model, spec).items()):
            experts, hidden, inner = shapes(module)[1]
            self.layers[index] = Experts(name, experts, hidden, inner, spec.for_layer(index, count))
        self.gpt_oss = is_gpt_oss(module)
        """Whether the model and its checkpoints hold the experts as `models.experts.from_gpt_oss` takes them."""

        state, saved = model.state_dict(keep_vars=True), checkpoint_names(model, spec)
        self.dense = {name: Dense(own, _shape(state[own]), _dtype(state[own])) for own, name in saved.items()}
        """The tensors outside the routed experts, by their checkpoint names, which engines load by."""
        self.aliases = saved
        """Maps a tensor's name in the model to its name in `dense`. transformers can save under either."""
        self.tied = {tied[0]: saved[tied[1]]} if (tied := tied_head(model)) else {}
        """Maps the name of a tied LM head to the embedding's name in `dense`."""
        self.unused = Unused(model)
        self.may_be_transposed = _transposes_experts(model)
        """Whether transformers also loads this family's fused experts with rows and columns swapped."""
        vision = getattr(model.config, "vision_config", None)
        towers = [name for name, module in model.named_modules() if vision and getattr(module, "config", 0) is vision]
        self.optional = {name for own, name in saved.items() if towers and own.startswith(f"{towers[0]}.")}
        """The vision tower's tensors, which an engine that serves only text does not hold."""


def _shape(tensor: Tensor) -> tuple[int, ...]:
    """Returns the full shape. ZeRO-3 empties a parameter and keeps its shape in `ds_shape`."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def _dtype(tensor: Tensor) -> torch.dtype:
    """Returns the type on the wire. Buffers go as FP32, which is lossless whether or not the trainer casts them."""
    if not tensor.is_floating_point():
        return tensor.dtype
    return torch.bfloat16 if isinstance(tensor, torch.nn.Parameter) else torch.float32


def _transposes_experts(model: Any) -> bool:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import Transpose

    return any(
        isinstance(operation, Transpose) and "experts" in transform.target_patterns[0]
        for transform in get_model_conversion_mapping(model)
        for operation in getattr(transform, "operations", ())
    )
