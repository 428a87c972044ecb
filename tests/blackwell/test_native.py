"""On a Blackwell GPU, tests/kernels exercises the FP4 kernel only if these hold."""

import pytest
import torch
from helpers import DEVICE, GPU, layer_weights, routed, share_equal

from nvfp4_plugins import ExecutionSpec, pack_experts
from nvfp4_plugins.kernels import tensor_cores

pytestmark = pytest.mark.skipif(not GPU or torch.cuda.get_device_capability() < (10, 0), reason="needs Blackwell")


def test_the_gpu_passes_the_self_check():
    assert tensor_cores.find_fault(DEVICE) is None
    assert tensor_cores.is_native(ExecutionSpec(), DEVICE)


def test_both_kinds_of_tensor_cores_nearly_always_agree():
    weights, inputs = layer_weights(128, 2048, 768), routed(4096, 2048, 128, 8)
    native, wide = (pack_experts(*weights, ExecutionSpec(tensor_cores=cores))(*inputs) for cores in ("auto", "16bit"))
    print(f"equal outputs: {share_equal(native, wide):.4%}")
    assert share_equal(native, wide) > 0.99
