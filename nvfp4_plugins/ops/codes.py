"""Runs packed experts on activations that another rank has quantized. Shapes are named as in `ops.experts`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..format import BLOCK, TILE_VALUES, PackedWeight, QuantizedTensor
from ..reference import experts as reference
from .backend import backend, kernel_path, on_device
from .experts import PackedExperts


def by_slot_on_codes(experts: PackedExperts, x: QuantizedTensor, index: Tensor, weights: Tensor) -> Tensor:
    """Returns the bits of `experts.by_slot` for the activations [T, H] that were quantized by row to `x`.

    `index` and the BF16 `weights` are [T, K] and contiguous. Nothing here waits for the GPU, so a graph can capture it.
    """
    gate_up, down, spec, extras = experts.gate_up_proj, experts.down_proj, experts.spec, experts.extras
    assert isinstance(gate_up, PackedWeight) and spec.activation_scale == "row"
    with on_device(index):
        if spec.reference_only or kernel_path(index.device) == "reference":
            return reference.by_slot_on_codes(x, index, weights, gate_up, down, spec, extras)
        kernels, x = backend("experts", index.device), _padded(x)
        routes = kernels.route(index, len(gate_up.codes), kernels.gemm_for(spec, index.device))
        first = {"by_token": True, "bias": extras.gate_up_bias}
        if kernels.is_native(spec, index.device):
            fc1 = kernels.native_gemm(x, routes, gate_up, **first)
        else:
            fc1 = kernels.packed_gemm(_gemm_values(x), x.outer_scale, routes, gate_up, **first)
        fc2 = kernels.expert_linear(fc1, routes, down, spec, extras, second=True)
        rows = torch.empty_like(routes.rows).scatter_(1, routes.slots.long(), routes.rows).view(-1, 1)
        return kernels.combine(fc2, rows, rows, None).view(*index.shape, -1)


def _padded(x: QuantizedTensor) -> QuantizedTensor:
    """Pads the rows with zeros to the width of the weights' tiles."""
    if not (missing := -2 * x.codes.shape[1] % TILE_VALUES):
        return x
    scales = pad(x.block_scales.view(torch.uint8), (0, missing // BLOCK)).view(torch.float8_e4m3fn)
    return QuantizedTensor(pad(x.codes, (0, missing // 2)), scales, x.outer_scale)


def _gemm_values(x: QuantizedTensor) -> Tensor:
    """Returns code * block scale in BF16, where it is exact, in the order of `kernels.quantize.in_k_order`."""
    codes = torch.stack([x.codes, x.codes >> 4], -1)
    # Read as E4M3, a code's bits are its value over 64. A lookup table would have to be copied to the GPU.
    values = ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).bfloat16()
    values = values.view(len(codes), -1, BLOCK) * (x.block_scales.bfloat16() * 64)[..., None]
    return values.view(len(codes), -1, 4, 2, 2, 4).permute(0, 1, 3, 5, 2, 4).reshape(len(codes), -1)
