"""The sampler's fused steps, each written as the separate operations that it must match."""

from torch import Tensor

from ..format import Weight
from ..operands import NO_EXTRAS, ExpertExtras, SigmoidScores
from ..spec import ExecutionSpec
from . import experts, strict


def add_and_norm(
    residual: Tensor, branch: Tensor, scale: float, weight: Tensor, eps: float, spec: ExecutionSpec | None
) -> tuple[Tensor, Tensor, None]:
    """Returns the new residual and its RMSNorm. The operand is None, since these experts quantize their own input."""
    residual = residual + branch * scale
    return residual, strict.rms_norm(residual, weight, eps), None


def run_experts(
    logits: Tensor, k: int, renormalize: bool, sigmoid: SigmoidScores | None, slots: Tensor | None,
    x: Tensor, operand: None, gate_up_proj: Weight, down_proj: Weight, spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> Tensor:  # fmt: skip
    """Routes the tokens and returns the experts' output. Padding tokens, whose slot is negative, get zeros."""
    weights, index = strict.top_k(logits, k, renormalize, sigmoid)
    if slots is not None:
        index = index.masked_fill(slots[:, None] < 0, -1)
    return experts.forward(x, index, weights, gate_up_proj, down_proj, spec, extras)[0]


def add_shared(routed: Tensor, shared: Tensor) -> Tensor:
    """Adds the shared experts' output to the routed experts'. Both are BF16 [T, H]."""
    return routed + shared
