"""The sampler's fused steps. One kernel sums the experts' outputs, adds the residual, normalizes and quantizes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..format import Weight
from ..operands import NO_EXTRAS, ExpertExtras, SigmoidScores
from ..spec import ExecutionSpec
from . import launch
from .experts import expert_linear, gemm_for, packed_linears
from .overlap import wait_for_inputs
from .quantize import empty_operand, store_operand
from .router import top_k_and_route
from .routing import add_rows
from .rowwise import inverse_rms, normed, to_bf16


class ExpertRows(NamedTuple):
    """An expert layer's output before it is summed by token, which `add_and_norm` does.

    `y` is FC2's BF16 output [T * K, H], and `rows` and `slots` are as in `Routes`. `weights` are the routing weights
    [T, K], and `shared` is the output of any shared experts, [T, H].
    """

    y: Tensor
    rows: Tensor
    slots: Tensor
    weights: Tensor
    shared: Tensor | None = None


@triton.jit(do_not_specialize=["count"])
def _add_and_norm(
    RESIDUAL: tl.tensor, Y: tl.tensor, ROWS_OF: tl.tensor, SLOT_OF: tl.tensor, WEIGHTS: tl.tensor, SHARED: tl.tensor,
    NORM: tl.tensor, SUM: tl.tensor, X: tl.tensor, OPERAND: tl.tensor, OUTER: tl.tensor, count: int, eps: float,
    K: tl.constexpr, TOP_K: tl.constexpr, SCALE: tl.constexpr, QUANTIZE: tl.constexpr, FOUR_OVER_SIX: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    # Rows past the end repeat the last token, so they need no mask.
    tokens = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1).to(tl.int64)
    k = tl.arange(0, WIDTH)[None, :]
    at = tokens[:, None] * K + k
    residual, weight = tl.load(RESIDUAL + at, k < K, 0.0).to(tl.float32), tl.load(NORM + k, k < K, 0.0)
    if ROWS_OF is None:
        branch = tl.load(Y + at, k < K, 0.0).to(tl.float32)
    else:
        zeros = tl.zeros((ROWS, WIDTH), tl.float32)
        branch = to_bf16(add_rows(zeros, Y, ROWS_OF, SLOT_OF, WEIGHTS, tokens[:, None], k, K, TOP_K))
    if SHARED is not None:
        branch = to_bf16(branch + tl.load(SHARED + at, k < K, 0.0).to(tl.float32))
    if SCALE != 1:
        branch = to_bf16(branch * SCALE)
    total = to_bf16(residual + branch)
    tl.store(SUM + at, total.to(tl.bfloat16), k < K)
    x = normed(total, inverse_rms(total, K, eps), weight)
    tl.store(X + at, x.to(tl.bfloat16), k < K)
    if OPERAND is not None:
        store_operand(tl.reshape(x, (ROWS, WIDTH // 16, 16)), None, tokens, OPERAND, OUTER, K, QUANTIZE, FOUR_OVER_SIX)


def add_and_norm(
    residual: Tensor, branch: Tensor | ExpertRows, scale: float, weight: Tensor, eps: float, spec: ExecutionSpec | None
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """Returns the new residual, its RMSNorm and an operand for the experts. See `reference.fused.add_and_norm`.

    The operand is the normalized value in the format of `quantize.operand`. It is None unless `spec` is given and its
    experts run on `packed_gemm`.
    """
    (count, k), total, x = residual.shape, torch.empty_like(residual), torch.empty_like(residual)
    operand, quantize, four_over_six = None, False, False
    if spec and gemm_for(spec, x.device) is launch.packed_gemm:
        operand, quantize, four_over_six = empty_operand(x, k), spec.activation_scale != "none", spec.four_over_six
    parts, top_k = (branch, branch.rows.shape[1]) if isinstance(branch, ExpertRows) else ((branch, *[None] * 4), 0)
    grid, settings = launch.rows(count, k)
    _add_and_norm[grid](
        residual, *parts, weight, total, x, *(operand or (None, None)), count, eps, k, top_k, scale,
        quantize, four_over_six, **settings, **launch.overlap(x.device),
    )  # fmt: skip
    return total, x, operand


def run_experts(
    logits: Tensor, k: int, renormalize: bool, sigmoid: SigmoidScores | None, slots: Tensor | None,
    x: Tensor, operand: tuple[Tensor, Tensor] | None, gate_up_proj: Weight, down_proj: Weight, spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> ExpertRows:  # fmt: skip
    """Routes the tokens and runs the experts, leaving the sum to `add_and_norm`. See `reference.fused.run_experts`."""
    weights, routes = top_k_and_route(logits, k, renormalize, sigmoid, slots, gemm_for(spec, x.device))
    if operand is None or isinstance(gate_up_proj, Tensor) or isinstance(down_proj, Tensor):
        fc1 = expert_linear(x, routes, gate_up_proj, spec, extras, second=False)
        y = expert_linear(fc1, routes, down_proj, spec, extras, second=True)
    else:
        y = packed_linears(operand, routes, gate_up_proj, down_proj, spec, extras)
    return ExpertRows(y, routes.rows, routes.slots, weights)


def add_shared(routed: ExpertRows, shared: Tensor) -> ExpertRows:
    """Attaches the shared experts' output [T, H], which `add_and_norm` adds. See `reference.fused.add_shared`."""
    return routed._replace(shared=shared)
