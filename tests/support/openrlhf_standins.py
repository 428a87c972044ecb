"""What OpenRLHF needs to run without its compiled packages, and without a GPU. Set these before importing it."""

from pathlib import Path

from nvfp4_plugins.standins.environment import VLLM_ON_CPU

OPENRLHF_PACKAGES = Path(__file__).parent / "openrlhf_packages"
"""Goes on `PYTHONPATH`, with or without a GPU."""
OPENRLHF_ON_CPU = {
    **VLLM_ON_CPU,
    "DS_ACCELERATOR": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
