"""Makes every Triton launch compile for a GPU that is not there, and run nothing."""

import types

import triton
from triton.backends.compiler import GPUTarget

from nvfp4_plugins.kernels import launch, tensor_cores


def compile_only(monkeypatch, capability):
    """Returns the list that collects the compiled kernels."""
    compiled, run = [], triton.JITFunction.run
    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction,
        "run",
        lambda self, *args, warmup, **kwargs: compiled.append(run(self, *args, warmup=True, **kwargs)),
    )
    monkeypatch.setattr(launch, "_is_hopper", lambda device: capability // 10 == 9)
    monkeypatch.setattr(tensor_cores, "_choose", lambda device: capability in tensor_cores.TARGETS)
    return compiled
