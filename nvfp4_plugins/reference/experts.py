"""The expert layer, one expert at a time.

Rows are the (token, expert) pairs in the order that `route` gives, here and in the kernels.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..format import Domain, PackedWeight, QuantizedTensor, Weight, experts_and_rows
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
    """An activation as the GEMM sees it."""
    return x if spec.activation_scale == "none" else quantize(x, spec.activation_scale, spec.four_over_six)


def linear(x: Matrix, weight: Matrix) -> Tensor:
    """x @ weight.T in FP32. The sum is taken in FP64, where its order does not show."""
    (a, a_outer), (b, b_outer) = _factors(x), _factors(weight)
    return (a @ b.T).float() * (a_outer[:, None] * b_outer)


def _factors(x: Matrix) -> tuple[Tensor, Tensor]:
    if isinstance(x, QuantizedTensor):
        return x.block_values(torch.float64), x.outer_scale
    return x.double(), x.new_ones(len(x), dtype=torch.float32)


def silu(gate: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate.double()).float()


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return silu(gate).to(gate.dtype) * up


def fc2_input(gate_up: Tensor, p: Tensor, spec: ExecutionSpec) -> Tensor:
    """From FC1's FP32 output and the rows' router weights."""
    h = swiglu(gate_up.bfloat16() if spec.swiglu_cast == "before" else gate_up)
    return (h.float() * p if spec.router_weight == "before_fc2" else h).bfloat16()


def _select(weight: Weight, expert: int, k: int) -> Matrix:
    return weight.expert(expert, k) if isinstance(weight, PackedWeight) else weight[expert]


def forward(
    hidden: Tensor, index: Tensor, weights: Tensor, gate_up_proj: Weight, down_proj: Weight, spec: ExecutionSpec
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the layer's output, and FC1's and FC2's by row."""
    experts, width = experts_and_rows(gate_up_proj)
    out = torch.zeros_like(hidden, dtype=torch.float32)
    fc1, fc2 = hidden.new_zeros(index.numel(), width), hidden.new_zeros(index.numel(), hidden.shape[1])
    for expert, rows, tokens, slots in route(index, experts):
        p = weights[tokens, slots, None].float()
        fc1[rows] = gate_up = linear(operand(hidden[tokens], spec), _select(gate_up_proj, expert, hidden.shape[1]))
        fc2[rows] = linear(operand(fc2_input(gate_up, p, spec), spec), _select(down_proj, expert, width // 2))
        out.index_add_(0, tokens, fc2[rows].float() * (p if spec.router_weight == "after_fc2" else 1.0))
    return out.bfloat16(), fc1, fc2


def by_slot(
    hidden: Tensor, index: Tensor, weights: Tensor, gate_up_proj: Weight, down_proj: Weight, spec: ExecutionSpec
) -> Tensor:
    fc2 = forward(hidden, index, weights, gate_up_proj, down_proj, spec)[2]
    y = hidden.new_zeros(*index.shape, hidden.shape[1])
    for _, rows, tokens, slots in route(index, experts_and_rows(down_proj)[0]):
        y[tokens, slots] = fc2[rows]
    return y


def combine_slots(y: Tensor, index: Tensor, weights: Tensor, spec: ExecutionSpec) -> Tensor:
    p = weights.float() if spec.router_weight == "after_fc2" else torch.ones_like(weights)
    terms, tokens = y.float() * p.masked_fill(index < 0, 0).unsqueeze(-1), torch.arange(len(y), device=y.device)
    out = torch.zeros_like(terms[:, 0])
    for slots in index.argsort(stable=True).T:
        out += terms[tokens, slots]
    return out.bfloat16()


def backward(
    grad: Tensor,
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    fc1: Tensor,
    fc2: Tensor,
    spec: ExecutionSpec,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of hidden, weights, gate_up_proj and down_proj. Casts and quantizers have derivative 1."""

    def prime(x: Tensor, domain: Domain | str) -> Tensor:
        if spec.backward == "original" or domain == "none":
            return x.float()
        return quantize(x, domain, spec.four_over_six).dequantize(torch.bfloat16).float()  # type: ignore[arg-type]

    d_hidden, d_weights = torch.zeros_like(hidden, dtype=torch.float32), torch.zeros_like(weights)
    d_gate_up_proj, d_down_proj = torch.zeros_like(gate_up_proj), torch.zeros_like(down_proj)
    for expert, rows, tokens, slots in route(index, len(gate_up_proj)):
        g, p = grad[tokens].float(), weights[tokens, slots, None].float()
        after = spec.router_weight == "after_fc2"
        d_y = g * p if after else g
        d_h = d_y @ prime(down_proj[expert], spec.weight_scale)
        d_down_proj[expert] = d_y.T @ prime(fc2_input(fc1[rows].float(), p, spec), spec.activation_scale)
        d_p = g * fc2[rows] if after else d_h * swiglu(fc1[rows])
        d_weights[tokens, slots] = d_p.sum(-1).to(weights.dtype)

        d_h = d_h if after else d_h * p
        gate, up = fc1[rows].float().chunk(2, -1)
        sigmoid = gate.sigmoid()
        d_fc1 = torch.cat([d_h * up * sigmoid * (1 + gate * (1 - sigmoid)), d_h * gate * sigmoid], -1)
        d_gate_up_proj[expert] = d_fc1.T @ prime(hidden[tokens], spec.activation_scale)
        d_hidden.index_add_(0, tokens, d_fc1 @ prime(gate_up_proj[expert], spec.weight_scale))
    return d_hidden.bfloat16(), d_weights, d_gate_up_proj, d_down_proj
