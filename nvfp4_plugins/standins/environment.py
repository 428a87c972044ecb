"""The settings that make the official wheels run on the CPU. Set the variables before importing a framework."""

import os
from pathlib import Path

from ..samplers import CPU_SWITCH
from ..samplers.vllm.patch_points import has_v1_runner

SGLANG_PACKAGES = Path(__file__).parent / "packages" / "sglang"
"""Goes on `PYTHONPATH`. It stands in for the kernel library, which SGLang imports even on the CPU."""

VLLM_ON_CPU = {
    CPU_SWITCH: "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The V2 runner's own kernels are Triton, so they are interpreted. With no GPU visible, vLLM needs no driver.
    **({"VLLM_USE_V2_MODEL_RUNNER": "0"} if has_v1_runner() else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}),
}
SGLANG_ON_CPU = {
    CPU_SWITCH: "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_NCCL_SO_PATH": "none",
    "TRITON_INTERPRET": "1",  # SGLang's page allocator is a Triton kernel
}
SGLANG_ARGUMENTS = {
    "device": "cpu",
    "disable_cuda_graph": True,
    "disable_custom_all_reduce": True,
    "disable_overlap_schedule": True,
    "enable_memory_saver": False,
    "grammar_backend": "none",
    "sampling_backend": "pytorch",
}
VERL_ON_CPU = {**VLLM_ON_CPU, "VERL_PLATFORM": "cpu", "VERL_ENGINE_DEVICE": "cuda"}
VERL_MODULE = f"{__package__}.verl_platform"
"""The value of `VERL_USE_EXTERNAL_MODULES` that registers the CPU platform."""


def python_path(*folders: Path | str) -> str:
    """Returns a value for `PYTHONPATH` that puts `folders` before its current entries."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
