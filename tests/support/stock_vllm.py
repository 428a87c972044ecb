"""vLLM's own ModelOpt method, on the backend that decodes the weights before each product."""

import contextlib
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from engines import engine, worker_of
from helpers import GPU

from nvfp4_plugins.models.layout import layer_index


@contextlib.contextmanager
def stock_engine(folder):
    """On the CPU it loads and cannot run: vLLM is told that the backend suits the device, and does not warm up."""
    if not GPU and version("vllm") != "0.24.0":
        pytest.skip("this vLLM's own experts need a GPU")
    from vllm.model_executor.layers.fused_moe.oracle import nvfp4 as oracle

    settings = {"kernel_config": {"moe_backend": "triton"}, "enforce_eager": True}
    with contextlib.ExitStack() as stack:
        # moe_backend=emulation would also apply to the BF16 layers, which refuse it.
        emulation = oracle.NvFp4MoeBackend.EMULATION
        stack.enter_context(mock.patch.object(oracle, "map_nvfp4_backend", return_value=emulation))
        if not GPU:
            (backend,) = oracle.backend_to_kernel_cls(emulation)
            stack.enter_context(mock.patch.object(backend, "_supports_current_device", return_value=True))
            stack.enter_context(mock.patch("vllm.v1.worker.cpu_model_runner.CPUModelRunner.warming_up_model"))
        llm = stack.enter_context(engine(folder, quantization=None, **settings))
        assert worker_of(llm).model_config.quantization == "modelopt_fp4"
        yield llm


def decoded_experts(llm, layers=None):
    """By quantized layer, gate_up_proj and down_proj as vLLM's dequantizer gives them from what it has loaded."""
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype

    def decode(module, stem):
        parts = (getattr(module, f"{stem}_weight{part}") for part in ("", "_scale", "_scale_2"))
        return dequantize_to_dtype(*parts, torch.float32, swizzle=False)

    quantized = [item for item in worker_of(llm).get_model().named_modules() if hasattr(item[1], "weight_scale_2")]
    assert not quantized, f"vLLM takes {quantized[0][0]} for NVFP4"
    return {
        layer_index(name): (decode(module, "w13"), decode(module, "w2"))
        for name, module in worker_of(llm).get_model().named_modules()
        if hasattr(module, "w13_weight_scale_2") and (layers is None or layer_index(name) in layers)
    }
