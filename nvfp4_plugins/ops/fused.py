"""Steps that a sampler runs as few kernels, with the bits of the separate operations and without a backward pass.

An expert layer's input and output may pass between them in a form of the backend's own.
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
    """`residual + branch * scale`, and its RMSNorm. All are BF16 [tokens, width].

    The branch may come from `run_experts`. The third result is the operand that `run_experts` takes under `spec`.
    """
    with on_device(residual):
        return backend("fused", residual.device).add_and_norm(residual, branch, scale, weight, eps, spec)


def run_experts(
    logits: Tensor, k: int, renormalize: bool, sigmoid: SigmoidScores | None, slots: Tensor | None,
    x: Tensor, operand: Any, experts: PackedExperts,
) -> Any:  # fmt: skip
    """`top_k` and then the experts, as a branch for `add_and_norm`.

    A token whose cache slot is -1 is padding. It gets zeros, and makes the GPU read no expert.
    """
    weights = experts.gate_up_proj, experts.down_proj, experts.spec, experts.extras
    with on_device(x):
        return backend("fused", x.device).run_experts(logits, k, renormalize, sigmoid, slots, x, operand, *weights)


def add_shared(routed: Any, shared: Tensor) -> Any:
    """Adds a shared expert's output to the branch from `run_experts`."""
    return backend("fused", shared.device).add_shared(routed, shared)
