"""Reads a transformers experts module in the layout of `ops.experts`.

gpt-oss differs from the other families: its matrices are transposed, gate and up are interleaved, and it has biases and
a clamped activation. The packed weights, and so the sync and exports, have the one layout for every family.
"""

from typing import Any

from torch import Tensor

from ..operands import NO_EXTRAS, Clamp, ExpertExtras
from ..ops.layout import deinterleaved, transposed
from ..spec import ExecutionSpec

BIASES = ("gate_up_proj_bias", "down_proj_bias")
_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts"


def is_gpt_oss(module: Any) -> bool:
    """Whether a module is gpt-oss's experts, even after FSDP2 has sharded it."""
    kind = type(module)
    if kind.__name__.startswith("FSDP"):  # FSDP2 gives a module that it shards a subclass
        kind = kind.__bases__[-1]
    return f"{kind.__module__}.{kind.__qualname__}" == _GPT_OSS


def shapes(module: Any) -> list[tuple[int, ...]]:
    """Returns the shapes of `gate_up_proj` and `down_proj` as [E, 2I, H] and [E, H, I], however they are stored."""
    # ZeRO-3 empties a parameter, and keeps its full shape in `ds_shape`.
    found = [tuple(getattr(weight, "ds_shape", weight.shape)) for weight in (module.gate_up_proj, module.down_proj)]
    return [(count, rows, columns) for count, columns, rows in found] if is_gpt_oss(module) else found


def from_gpt_oss(weight: Tensor, projection: str) -> Tensor:
    """Rearranges gpt-oss's expert weights from [E, K, N] to BF16 [E, N, K], with the gate's rows first."""
    return transposed(weight, interleaved=projection == "gate_up_proj")


def arrange_bias(bias: Tensor, name: str) -> Tensor:
    """Reorders one of gpt-oss's `BIASES` to match the rows that `from_gpt_oss` returns."""
    return deinterleaved(bias) if name == BIASES[0] else bias


def matrices(module: Any, projection: str) -> Tensor:
    """Returns the module's `gate_up_proj` or `down_proj` as [E, N, K], differentiably."""
    weight = getattr(module, projection)
    return from_gpt_oss(weight, projection) if is_gpt_oss(module) else weight


def clamp(module: Any) -> Clamp | None:
    """Returns the constants of gpt-oss's clamped SwiGLU, or None for the other families."""
    return Clamp(module.alpha, module.limit) if is_gpt_oss(module) else None


def extras(module: Any) -> ExpertExtras:
    """Returns the module's biases, in BF16, and its activation clamp. Only gpt-oss has them."""
    if not is_gpt_oss(module):
        return NO_EXTRAS
    gate_up, down = (arrange_bias(getattr(module, name), name).bfloat16().contiguous() for name in BIASES)
    return ExpertExtras(gate_up, down, clamp(module))


def operands(module: Any, spec: ExecutionSpec) -> tuple[Tensor, Tensor, ExecutionSpec, ExpertExtras]:
    """Returns the arguments of `pack_experts` for a module. They are also the last arguments of `ops.experts`."""
    return matrices(module, "gate_up_proj"), matrices(module, "down_proj"), spec, extras(module)
