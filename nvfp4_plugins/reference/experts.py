"""The expert layer, one expert at a time.

A row is one (token, expert) pair. Rows are in the order that `route` gives, here and in the kernels. FC1 is the gate
and up projection, and FC2 the down projection. Shapes are named as in `ops.experts`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..format import Domain, PackedWeight, QuantizedTensor, Weight, experts_and_rows
from ..operands import NO_EXTRAS, Clamp, ExpertExtras
from ..spec import ExecutionSpec
from .quantize import quantize

Matrix = QuantizedTensor | Tensor


def route(index: Tensor, experts: int) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """Yields (expert, its rows, their tokens, their slots) by ascending expert. Ids outside the range get no rows."""
    ids = torch.where((index >= 0) & (index < experts), index, experts).flatten()
    pairs, start = ids.argsort(stable=True), 0
    for expert, count in enumerate(ids.bincount(minlength=experts)[:experts].tolist()):
        if count:
            rows = slice(start, start + count)
            yield expert, rows, pairs[rows] // index.shape[1], pairs[rows] % index.shape[1]
        start += count


def operand(x: Tensor, spec: ExecutionSpec) -> Matrix:
    """Returns an activation as the matmul takes it: quantized, unless the spec keeps activations in BF16."""
    return x if spec.activation_scale == "none" else quantize(x, spec.activation_scale, spec.four_over_six)


def linear(x: Matrix, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """Computes x @ weight.T + bias in FP32. The sum is taken in FP64, so that its order does not affect the result."""
    (a, a_outer), (b, b_outer) = _factors(x), _factors(weight)
    acc, scale = (a @ b.T).float(), a_outer[:, None] * b_outer
    return acc * scale if bias is None else (acc.double() * scale + bias).float()  # one fused multiply-add


def _factors(x: Matrix) -> tuple[Tensor, Tensor]:
    if isinstance(x, QuantizedTensor):
        return x.block_values(torch.float64), x.outer_scale
    return x.double(), x.new_ones(len(x), dtype=torch.float32)


def silu(gate: Tensor) -> Tensor:
    """Computes SiLU in FP64 and rounds it to FP32."""
    return torch.nn.functional.silu(gate.double()).float()


def swiglu(gate_up: Tensor, clamp: Clamp | None = None) -> Tensor:
    """Applies SwiGLU to [rows, 2I], gate first, and returns [rows, I] in the same dtype."""
    gate, up = gate_up.chunk(2, -1)
    if clamp is None:
        return silu(gate).to(gate.dtype) * up
    gate, up = gate.double().clamp(max=clamp.limit), up.float().clamp(-clamp.limit, clamp.limit)
    return (gate * (clamp.alpha * gate).sigmoid()).float().to(gate_up.dtype) * (up + 1).to(gate_up.dtype)


def _swiglu_backward(d_h: Tensor, gate_up: Tensor, clamp: Clamp | None) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    alpha, d_gate, d_up = 1.0, d_h, d_h
    if clamp is not None:
        alpha, limit = clamp
        d_gate, d_up = d_h * (gate <= limit), d_h * (up.abs() <= limit)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    sigmoid = (alpha * gate).sigmoid()
    return torch.cat([d_gate * up * sigmoid * (1 + alpha * gate * (1 - sigmoid)), d_up * gate * sigmoid], -1)


def fc2_input(gate_up: Tensor, p: Tensor, spec: ExecutionSpec, clamp: Clamp | None = None) -> Tensor:
    """Computes FC2's BF16 input [rows, I] from FC1's output [rows, 2I] and the routing weights p [rows, 1]."""
    h = swiglu(gate_up.bfloat16() if spec.swiglu_cast == "before" else gate_up, clamp)
    return (h.float() * p if spec.router_weight == "before_fc2" else h).bfloat16()


def _select(weight: Weight, expert: int, k: int) -> Matrix:
    return weight.expert(expert, k) if isinstance(weight, PackedWeight) else weight[expert]


def _expert_linear(x: Tensor, weight: Weight, bias: Tensor | None, expert: int, spec: ExecutionSpec) -> Tensor:
    return linear(operand(x, spec), _select(weight, expert, x.shape[1]), None if bias is None else bias[expert])


def first_linear(
    hidden: Tensor, index: Tensor, gate_up_proj: Weight, spec: ExecutionSpec, extras: ExpertExtras = NO_EXTRAS
) -> Tensor:
    """Returns FC1's output [T * K, 2I]. It is FP32 if the spec rounds only after SwiGLU."""
    experts, width = experts_and_rows(gate_up_proj)
    fc1 = hidden.new_zeros(index.numel(), width, dtype=None if spec.swiglu_cast == "before" else torch.float32)
    for expert, rows, tokens, _ in route(index, experts):
        fc1[rows] = _expert_linear(hidden[tokens], gate_up_proj, extras.gate_up_bias, expert, spec)
    return fc1


def second_linear(
    fc1: Tensor,
    index: Tensor,
    weights: Tensor,
    down_proj: Weight,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> tuple[Tensor, Tensor]:
    """Runs SwiGLU and FC2. Returns the layer's output [T, H] and FC2's [T * K, H], both BF16."""
    experts, width = experts_and_rows(down_proj)
    out = fc1.new_zeros(len(index), width, dtype=torch.float32)
    fc2 = fc1.new_zeros(len(fc1), width, dtype=torch.bfloat16)
    for expert, rows, tokens, slots in route(index, experts):
        p = weights[tokens, slots, None].float()
        fc2[rows] = _expert_linear(
            fc2_input(fc1[rows], p, spec, extras.clamp), down_proj, extras.down_bias, expert, spec
        )
        out.index_add_(0, tokens, fc2[rows].float() * (p if spec.router_weight == "after_fc2" else 1.0))
    return out.bfloat16(), fc2


def forward(
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up_proj: Weight,
    down_proj: Weight,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the layer's output [T, H], FC1's [T * K, 2I] and FC2's [T * K, H], all BF16."""
    fc1 = first_linear(hidden, index, gate_up_proj, spec, extras)
    out, fc2 = second_linear(fc1, index, weights, down_proj, spec, extras)
    return out, fc1.bfloat16(), fc2


def by_slot(
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up_proj: Weight,
    down_proj: Weight,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> Tensor:
    """Returns FC2's outputs as [T, K, H], with zeros for ids outside these experts."""
    fc2 = forward(hidden, index, weights, gate_up_proj, down_proj, spec, extras)[2]
    return _in_slots(fc2, index, experts_and_rows(down_proj)[0])


def by_slot_on_codes(
    x: QuantizedTensor,
    index: Tensor,
    weights: Tensor,
    gate_up_proj: Weight,
    down_proj: Weight,
    spec: ExecutionSpec,
    extras: ExpertExtras = NO_EXTRAS,
) -> Tensor:
    """Computes `by_slot` from activations that are already quantized."""
    (experts, width), bias = experts_and_rows(gate_up_proj), extras.gate_up_bias
    fc1 = x.outer_scale.new_zeros(index.numel(), width)  # `fc2_input` rounds it where the spec says
    for expert, rows, tokens, _ in route(index, experts):
        own, weight = (
            QuantizedTensor(*(part[tokens] for part in x)),
            _select(gate_up_proj, expert, 2 * x.codes.shape[1]),
        )
        fc1[rows] = linear(own, weight, None if bias is None else bias[expert])
    return _in_slots(second_linear(fc1, index, weights, down_proj, spec, extras)[1], index, experts)


def _in_slots(fc2: Tensor, index: Tensor, experts: int) -> Tensor:
    y = fc2.new_zeros(*index.shape, fc2.shape[1])
    for _, rows, tokens, slots in route(index, experts):
        y[tokens, slots] = fc2[rows]
    return y


def combine_slots(
    y: Tensor, index: Tensor, weights: Tensor, spec: ExecutionSpec, start: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Weights y [T, K, H] and adds it to any `start` in FP32, by ascending expert id as in `forward`."""
    p = weights.float() if spec.router_weight == "after_fc2" else torch.ones_like(weights)
    terms, tokens = y.float() * p.masked_fill(index < 0, 0).unsqueeze(-1), torch.arange(len(y), device=y.device)
    out = torch.zeros_like(terms[:, 0]) if start is None else start.clone()
    for slots in index.argsort(stable=True).T:
        out += terms[tokens, slots]
    return out.to(dtype)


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
    """Returns the gradients of hidden, weights, gate_up_proj, down_proj and any biases.

    Gradients pass straight through casts and quantizers. With dequantized operands the weights may be packed, and `fc2`
    may be None: the routing weights' gradient then comes from FC2's input and that input's gradient.
    """

    def operand(x: Matrix, domain: Domain | str) -> Tensor:
        if isinstance(x, Tensor) and spec.backward != "original" and domain != "none":
            x = quantize(x, domain, spec.four_over_six)  # type: ignore[arg-type]
        return (x if isinstance(x, Tensor) else x.dequantize(torch.bfloat16)).float()

    (experts, width), inner = experts_and_rows(down_proj), fc1.shape[1] // 2
    d_hidden, d_weights = torch.zeros_like(hidden, dtype=torch.float32), torch.zeros_like(weights)
    d_gate_up_proj, d_down_proj = hidden.new_zeros(experts, 2 * inner, width), hidden.new_zeros(experts, width, inner)
    d_biases = [torch.zeros_like(bias) for bias in extras[:2] if bias is not None]
    after = spec.router_weight == "after_fc2"
    for expert, rows, tokens, slots in route(index, experts):
        g, p = grad[tokens].float(), weights[tokens, slots, None].float()
        d_h = g @ operand(_select(down_proj, expert, inner), spec.weight_scale)
        h = operand(fc2_input(fc1[rows].float(), p, spec, extras.clamp), spec.activation_scale)
        d_down_proj[expert] = g.T @ (h * p if after else h)
        d_p = d_h * swiglu(fc1[rows], extras.clamp) if not after else d_h * h if fc2 is None else g * fc2[rows]
        d_p = d_p.sum(-1)
        if extras.down_bias is not None and after and fc2 is None:
            d_p += g @ extras.down_bias[expert].float()
        d_weights[tokens, slots] = d_p.to(weights.dtype)

        d_fc1 = _swiglu_backward(d_h * p, fc1[rows], extras.clamp)
        if d_biases:
            d_biases[0][expert], d_biases[1][expert] = d_fc1.sum(0), (g * p if after else g).sum(0)
        d_gate_up_proj[expert] = d_fc1.T @ operand(hidden[tokens], spec.activation_scale)
        d_rows = d_fc1 @ operand(_select(gate_up_proj, expert, width), spec.weight_scale)
        d_hidden.index_add_(0, tokens, d_rows.bfloat16().float())  # as the kernels and expert parallelism round it
    return [d_hidden.bfloat16(), d_weights, d_gate_up_proj, d_down_proj, *d_biases]
