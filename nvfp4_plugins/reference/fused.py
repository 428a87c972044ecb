"""The sampler's fused steps, each as the operations that it stands for."""

from torch import Tensor

from ..format import Weight
from ..operands import NO_EXTRAS, ExpertExtras, SigmoidScores
from ..spec import ExecutionSpec
from . import experts, strict


def add_and_norm(
    residual: Tensor, branch: Tensor, scale: float, weight: Tensor, eps: float, spec: ExecutionSpec | None
) -> tuple[Tensor, Tensor, None]:
    residual = residual + branch * scale
    return residual, strict.rms_norm(residual, weight, eps), None


def run_experts(
    logits: Tensor, k: int, renormalize: bool, sigmoid: SigmoidScores | None, slots: Tensor | None,
    x: Tensor, operand: None, gate_up_proj: Weight, down_proj: Weight, spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> Tensor:  # fmt: skip
    weights, index = strict.top_k(logits, k, renormalize, sigmoid)
    if slots is not None:
        index = index.masked_fill(slots[:, None] < 0, -1)
    return experts.forward(x, index, weights, gate_up_proj, down_proj, spec, extras)[0]


def add_shared(routed: Tensor, shared: Tensor) -> Tensor:
    return routed + shared
