"""Experts on activations that arrive as 4-bit codes have the bits of experts that quantize them themselves."""

import fp4_dots
import pytest
import torch
from helpers import layer_weights, randn, routed, same_bits

from nvfp4_plugins import ExecutionSpec, pack_experts, quantize
from nvfp4_plugins.kernels import tensor_cores
from nvfp4_plugins.operands import ExpertExtras
from nvfp4_plugins.ops.codes import by_slot_on_codes


@pytest.mark.parametrize(
    ("preset", "hidden", "native"), [("default", 128, False), ("miles", 80, False), ("default", 80, True)]
)
def test_codes_give_the_bits_of_bf16_activations(preset, hidden, native, monkeypatch):
    if native:
        fp4_dots.pretend_blackwell(monkeypatch, fp4_dots.right)
        monkeypatch.setattr(tensor_cores, "_choose", lambda device: True)
    spec, (x, index, weights) = ExecutionSpec.preset(preset), routed(9, hidden, 4, 2)
    x[0, 0], x[1] = 1e6, 0  # for subnormal block scales, and for none
    packed = pack_experts(*layer_weights(3, hidden, 32), spec, ExpertExtras(randn(3, 64), randn(3, hidden)))
    want, codes = packed.by_slot(x, index, weights), quantize(x, "row", spec.four_over_six)
    assert same_bits(by_slot_on_codes(packed, codes, index, weights), want)
    assert not same_bits(packed.by_slot(codes.dequantize(torch.bfloat16) * 1.01, index, weights), want)
