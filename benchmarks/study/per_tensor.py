"""Runs `activation_scale=tensor` on the kernels. The plugin keeps that setting on its reference, too slow to train."""

import torch

from nvfp4_plugins.kernels import experts
from nvfp4_plugins.kernels.packed_gemm import packed_gemm
from nvfp4_plugins.kernels.quantize import operand, rounded
from nvfp4_plugins.operands import NO_EXTRAS
from nvfp4_plugins.ops import experts as operators


def expert_linear(x, routes, weight, spec, extras, *, second, by_row=experts.expert_linear):
    """One outer scale for all the rows of an expert."""
    if spec.activation_scale != "tensor":
        return by_row(x, routes, weight, spec, extras, second=second)
    assert extras == NO_EXTRAS
    rows = rounded(x, None, gated=True) if second else x[routes.tokens]
    expert = torch.bucketize(torch.arange(len(rows), device=x.device), routes.offsets[1:], right=True)
    own = rows.abs().amax(1).float()
    amax = own.new_zeros(len(routes.offsets)).scatter_reduce(0, expert, own, "amax")[expert]
    values, outer = operand(rows, gated=False, quantize=True, four_over_six=spec.four_over_six, amax=amax)
    return packed_gemm(values, outer, routes, weight, by_token=False)


def install(replace=setattr):
    replace(experts, "expert_linear", expert_linear)
    replace(operators, "_implementation", lambda hidden, spec: experts)
