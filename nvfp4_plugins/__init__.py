"""NVFP4 experts for RL on MoE models, with the same numbers in learner and sampler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .models.convert import convert
    from .ops.experts import experts, pack_experts
    from .ops.quantize import quantize
    from .spec import ExecutionSpec

__version__ = "0.2.0.dev0"
__all__ = ["ExecutionSpec", "convert", "experts", "pack_experts", "quantize"]

# Frameworks import our entry points in every process, even without the flag, so these names are imported lazily.
_HOMES = {
    "ExecutionSpec": ".spec",
    "convert": ".models.convert",
    "experts": ".ops.experts",
    "pack_experts": ".ops.experts",
    "quantize": ".ops.quantize",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
