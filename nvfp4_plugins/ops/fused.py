"""Fused steps for the sampler. They match the separate operations bit for bit, and have no backward pass.

The expert layer's input and output pass between these steps in a form that only the backend understands.
"""

from typing import Any

from torch import Tensor

from ..operands import SigmoidScores
from ..spec import ExecutionSpec
from .backend import backend, on_device
from .experts import PackedExperts


def add_and_norm(
    residual: Tensor, branch: Any, scale: float, weight: Tensor, eps: float, spec: ExecutionSpec | None = None
) -> tuple[Tensor, Tensor, Any]:
    """Returns `residual + branch * scale` and its RMSNorm, both BF16 [tokens, width], and the experts' operand.

    `branch` may come from `run_experts`. The operand is the input that `run_experts` takes under `spec`.
    """
    with on_device(residual):
        return backend("fused", residual.device).add_and_norm(residual, branch, scale, weight, eps, spec)


def run_experts(
    logits: Tensor, k: int, renormalize: bool, sigmoid: SigmoidScores | None, slots: Tensor | None,
    x: Tensor, operand: Any, experts: PackedExperts,
) -> Any:  # fmt: skip
    """Routes the tokens x [tokens, width] by `top_k` and runs the experts. Returns a branch for `add_and_norm`.

    A token whose cache slot is -1 is padding. It gets zeros, and no expert's weights are read for it.
    """
    weights = experts.gate_up_proj, experts.down_proj, experts.spec, experts.extras
    with on_device(x):
        return backend("fused", x.device).run_experts(logits, k, renormalize, sigmoid, slots, x, operand, *weights)


def add_shared(routed: Any, shared: Tensor) -> Any:
    """Adds a shared expert's output to the branch from `run_experts`."""
    return backend("fused", shared.device).add_shared(routed, shared)
