"""The variables that make the official vLLM wheel run on the CPU. Set them before vLLM is imported."""

from ..samplers.vllm import CPU_SWITCH

VLLM_ON_CPU = {
    CPU_SWITCH: "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}
VERL_ON_CPU = {**VLLM_ON_CPU, "VERL_PLATFORM": "cpu", "VERL_ENGINE_DEVICE": "cuda"}
VERL_MODULE = f"{__package__}.verl_platform"
"""For `VERL_USE_EXTERNAL_MODULES`."""
