"""The expert layer as a sequence of kernels, forward and backward.

A row is one (token, expert) pair. FC1 is the gate and up projection, and FC2 the down projection. Shapes are named as
in `ops.experts`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..format import TILE_ROWS, PackedWeight, Weight, experts_and_rows
from ..operands import NO_EXTRAS, ExpertExtras
from ..spec import ExecutionSpec
from . import launch
from .backward_gemm import bias_gradient, input_gradient, weight_gradient
from .gemm import grouped_gemm
from .native_gemm import native_gemm
from .packed_gemm import packed_gemm
from .quantize import native_operand, operand, rounded, unpack
from .rounding import activation, clamped, dequantized, swiglu
from .routing import Routes, combine, route
from .sizes import next_power_of_2
from .tensor_cores import is_native


def expert_linear(
    x: Tensor, routes: Routes, weight: Weight, spec: ExecutionSpec, extras: ExpertExtras = NO_EXTRAS, *, second: bool
) -> Tensor:
    """Runs one of the two grouped GEMMs, and first quantizes its input if the spec says so.

    FC1 takes BF16 tokens [T, H] and returns BF16 [T * K, 2I]. With `second`, it applies SwiGLU to FC1's output and
    returns FC2's, BF16 [T * K, H]. `routes` must have been built for `gemm_for(spec, x.device)`.
    """
    bias, clamp = (extras.down_bias, extras.clamp) if second else (extras.gate_up_bias, None)
    if not isinstance(weight, PackedWeight):
        return grouped_gemm(rounded(x, None, gated=second, clamp=clamp), routes, weight, by_token=not second, bias=bias)
    if is_native(spec, x.device):
        rows = native_operand(x, gated=second, four_over_six=spec.four_over_six, clamp=clamp)
        return native_gemm(rows, routes, weight, by_token=not second, bias=bias)
    quantize = spec.activation_scale != "none"
    values, outer = operand(x, gated=second, quantize=quantize, four_over_six=spec.four_over_six, clamp=clamp)
    return packed_gemm(values, outer, routes, weight, by_token=not second, bias=bias)


def gemm_for(spec: ExecutionSpec, device: torch.device) -> launch.Gemm:
    """Returns the launch-settings function of the GEMM that `expert_linear` will use, which `route` needs."""
    if not spec.quantized:
        return launch.grouped_gemm
    return launch.native_gemm if is_native(spec, device) else launch.packed_gemm


def packed_linears(
    x: tuple[Tensor, Tensor],
    routes: Routes,
    gate_up_proj: PackedWeight,
    down_proj: PackedWeight,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> Tensor:
    """Runs FC1 and FC2 on packed weights, and returns FC2's output, BF16 [T * K, H].

    `x` is FC1's input as `quantize.operand` returns it. Activations that stay in BF16 need no amax of the whole row, so
    in that case FC1's epilogue can apply SwiGLU and write FC2's operand itself.
    """
    gated = spec.activation_scale == "none" and experts_and_rows(gate_up_proj)[1] % TILE_ROWS == 0
    first = packed_gemm(
        *x, routes, gate_up_proj, by_token=True, gated=gated, bias=extras.gate_up_bias, clamp=extras.clamp
    )
    if gated:
        return packed_gemm(first, None, routes, down_proj, by_token=False, bias=extras.down_bias)
    return expert_linear(first, routes, down_proj, spec, extras, second=True)


def _linears(
    hidden: Tensor,
    index: Tensor,
    gate_up_proj: Weight,
    down_proj: Weight,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> tuple[Routes, Tensor, Tensor]:
    routes = route(index, experts_and_rows(down_proj)[0], gemm_for(spec, hidden.device))
    fc1 = expert_linear(hidden, routes, gate_up_proj, spec, extras, second=False)
    return routes, fc1, expert_linear(fc1, routes, down_proj, spec, extras, second=True)


def forward(
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up_proj: Weight,
    down_proj: Weight,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the layer's output, FC1's and FC2's. See `reference.experts.forward`."""
    routes, fc1, fc2 = _linears(hidden, index, gate_up_proj, down_proj, spec, extras)
    return combine(fc2, routes.rows, routes.slots, weights), fc1, fc2


def first_linear(
    hidden: Tensor, index: Tensor, gate_up_proj: Weight, spec: ExecutionSpec, extras: ExpertExtras = NO_EXTRAS
) -> Tensor:
    """Returns FC1's output, BF16 [T * K, 2I]. See `reference.experts.first_linear`."""
    routes = route(index, experts_and_rows(gate_up_proj)[0], gemm_for(spec, hidden.device))
    return expert_linear(hidden, routes, gate_up_proj, spec, extras, second=False)


def second_linear(
    fc1: Tensor,
    index: Tensor,
    weights: Tensor,
    down_proj: Weight,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> tuple[Tensor, Tensor]:
    """Runs SwiGLU and FC2, and returns the layer's output and FC2's. See `reference.experts.second_linear`."""
    routes = route(index, experts_and_rows(down_proj)[0], gemm_for(spec, fc1.device))
    fc2 = expert_linear(fc1, routes, down_proj, spec, extras, second=True)
    return combine(fc2, routes.rows, routes.slots, weights), fc2


def by_slot(
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up_proj: Weight,
    down_proj: Weight,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> Tensor:
    """Returns FC2's outputs as [T, K, H], before the routing weights. See `reference.experts.by_slot`."""
    routes, _, fc2 = _linears(hidden, index, gate_up_proj, down_proj, spec, extras)
    rows = torch.empty_like(routes.rows).scatter_(1, routes.slots.long(), routes.rows).view(-1, 1)
    return combine(fc2, rows, rows, None).view(*index.shape, -1)


def combine_slots(
    y: Tensor, index: Tensor, weights: Tensor, spec: ExecutionSpec, start: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Weights and sums the result of `by_slot` into [T, H]. See `reference.experts.combine_slots`."""
    ids, slots = index.sort(stable=True)
    rows = slots + torch.arange(0, index.numel(), index.shape[1], device=y.device)[:, None]
    return combine(y.flatten(0, 1), rows.masked_fill_(ids < 0, -1), slots, weights, start, dtype)


@triton.jit
def _swiglu_backward(
    d_h: tl.tensor, gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if LIMIT is None:
        sigmoid = tl.sigmoid(gate)
        return d_h * sigmoid * up * (1 + gate * (1 - sigmoid)), d_h * sigmoid * gate
    else:
        cut, factor = clamped(gate, up, LIMIT)
        d_gate, d_up = _swiglu_backward(d_h, cut * ALPHA, factor, None, None)
        return tl.where(gate > LIMIT, 0.0, d_gate), tl.where(tl.abs(up) > LIMIT, 0.0, d_up * (1 / ALPHA))


@triton.jit(do_not_specialize=["count"])
def _between_linears(
    DH: tl.tensor, FC1: tl.tensor, G: tl.tensor, FC2: tl.tensor, ROW_OF: tl.tensor, SLOT_OF: tl.tensor,
    WEIGHTS: tl.tensor, D_FC1: tl.tensor, D_WEIGHTS: tl.tensor, count: int, N: tl.constexpr, H: tl.constexpr,
    TOP_K: tl.constexpr, QUANTIZE: tl.constexpr, FOUR_OVER_SIX: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the gradients of FC1's output and of the routing weights.

    DH holds the gradient of FC2's input, not yet multiplied by the routing weight. The kernel overwrites it with FC2's
    input times the routing weight, which is what FC2's weight gradient needs.
    """
    pairs = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, tokens = tl.load(ROW_OF + pairs, pairs < count, -1).to(tl.int64), pairs // TOP_K
    slots = tokens * TOP_K + tl.load(SLOT_OF + pairs, pairs < count, 0)
    p = tl.load(WEIGHTS + slots, rows >= 0, 0.0).to(tl.float32)[:, None]
    n = tl.arange(0, WIDTH)[None, :]
    at, live = rows[:, None] * N + n, (rows >= 0)[:, None] & (n < N)
    gate_at = at + rows[:, None] * N
    d_h = tl.load(DH + at, live, 0.0).to(tl.float32)
    gate, up = tl.load(FC1 + gate_at, live, 0.0).to(tl.float32), tl.load(FC1 + gate_at + N, live, 0.0).to(tl.float32)

    d_gate, d_up = _swiglu_backward(d_h * p, gate, up, ALPHA, LIMIT)
    tl.store(D_FC1 + gate_at, d_gate.to(tl.bfloat16), live)
    tl.store(D_FC1 + gate_at + N, d_up.to(tl.bfloat16), live)

    h = swiglu(gate, up, ALPHA, LIMIT)
    if QUANTIZE:
        h = tl.reshape(dequantized(tl.reshape(h, (ROWS, WIDTH // 16, 16)), None, rows, FOUR_OVER_SIX), h.shape)
    tl.store(DH + at, (h * p).to(tl.bfloat16), live)
    if FC2 is None:
        d_p = tl.sum(d_h * h, 1)
    else:
        k = tl.arange(0, next_power_of_2(H))[None, :]
        live = (rows >= 0)[:, None] & (k < H)
        g = tl.load(G + tokens[:, None] * H + k, live, 0.0).to(tl.float32)
        d_p = tl.sum(g * tl.load(FC2 + rows[:, None] * H + k, live, 0.0).to(tl.float32), 1)
    tl.store(D_WEIGHTS + slots, d_p.to(tl.bfloat16), pairs < count)


def backward(
    grad: Tensor,
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up_proj: Weight,
    down_proj: Weight,
    fc1: Tensor,
    fc2: Tensor | None,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> list[Tensor]:
    """Returns the gradients of hidden, weights, both projections and any biases. See `reference.experts.backward`."""

    def operand(x: Weight, scale: str, k: int) -> Tensor:
        if isinstance(x, PackedWeight):
            return unpack(x, k)
        domain = None if spec.backward == "original" or scale == "none" else scale
        return rounded(x, domain, four_over_six=spec.four_over_six)  # type: ignore[arg-type]

    # The routing weight is applied between the two linears, where rows are shortest, so `grad` is never copied. The
    # steps are ordered so that each large temporary is freed before the next is allocated.
    width, inner = hidden.shape[1], fc1.shape[1] // 2
    routes = route(index, experts_and_rows(down_proj)[0], launch.grouped_gemm)
    h = input_gradient(grad, routes, operand(down_proj, spec.weight_scale, inner), by_token=True)
    d_fc1, d_weights = torch.empty_like(fc1), torch.empty_like(weights)
    quantize = spec.activation_scale != "none" and spec.backward != "original"
    grid, settings = launch.rows(len(h), inner)
    _between_linears[grid](
        h, fc1, grad, fc2, routes.rows, routes.slots, weights, d_fc1, d_weights, len(h), inner, width, index.shape[1],
        quantize, spec.four_over_six, *activation(extras.clamp), **settings,
    )  # fmt: skip
    d_down_proj = weight_gradient(grad, h, routes, transpose=False)
    del h
    d_rows = input_gradient(d_fc1, routes, operand(gate_up_proj, spec.weight_scale, width), by_token=False)
    d_hidden = combine(d_rows, routes.rows, routes.slots, None)
    del d_rows
    d_gate_up_proj = weight_gradient(operand(hidden, spec.activation_scale, width), d_fc1, routes, transpose=True)
    if extras.down_bias is None:
        return [d_hidden, d_weights, d_gate_up_proj, d_down_proj]
    chosen = index[..., None] == torch.arange(len(extras.down_bias), device=index.device)
    if fc2 is None:  # FC2's output includes the bias, so without it the bias's term is still missing
        d_weights += (chosen * (grad @ extras.down_bias.T)[:, None]).sum(2)
    d_down_bias = (chosen * weights[..., None]).sum(1).T @ grad
    return [d_hidden, d_weights, d_gate_up_proj, d_down_proj, bias_gradient(d_fc1, routes), d_down_bias]
