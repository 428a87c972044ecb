"""Lets a vLLM engine compile, which takes a minute, while the GPU has no room for its weights and its cache.

Until then all layers share one layer's experts. By default they get their own before the CUDA graphs are made.
"""

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from nvfp4_plugins.patch_points import wraps


def wait_before_loading(wait):
    """For an engine that does not use torch.compile."""
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    @wraps(UniProcExecutor, "_init_executor")
    def load(own, executor):
        wait()
        own(executor)


def wait_after_compiling(wait, batches, keep_sharing=False):
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    shared = {}

    def share(module, name, parameter):
        if name.startswith(("w13_weight", "w2_weight")) and parameter is not None and parameter.dim() >= 3:
            parameter.data = shared.setdefault((name, parameter.shape, parameter.dtype), parameter.data)

    @wraps(UniProcExecutor, "_init_executor")
    def load(own, executor):
        with register_module_parameter_registration_hook(share):
            own(executor)
        assert shared, "this vLLM has other names for its experts' weights"

    @wraps(UniProcExecutor, "determine_available_memory")
    def compile_and_wait(own, executor):
        memory, worker = own(executor), executor.driver_worker
        for batch in batches:  # Triton compiles the experts' kernels for each
            worker.model_runner._dummy_run(batch, is_profile=True)
        torch.cuda.empty_cache()
        wait()
        addresses = set() if keep_sharing else {tensor.data_ptr() for tensor in shared.values()}
        for parameter in worker.get_model().parameters():
            if parameter.data_ptr() in addresses:
                parameter.data = parameter.data.clone()
        shared.clear()
        torch.cuda.empty_cache()
        return memory
