"""Lets a stock vLLM engine run torch.compile, which takes a minute, while the GPU has no room for its weights.

Until then all layers share one layer's experts. They get their own before the cache and the CUDA graphs are made.
"""

import torch
from torch.overrides import TorchFunctionMode

from nvfp4_plugins.seams import wraps


class _SharedExperts(TorchFunctionMode):
    def __init__(self, config):
        super().__init__()
        experts, hidden, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self._shapes, self.tensors = ((experts, 2 * inner, hidden), (experts, hidden, inner)), {}

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is not torch.empty or arguments not in self._shapes:
            return function(*arguments, **keywords or {})
        key = arguments, (keywords or {}).get("dtype")
        if key not in self.tensors:
            self.tensors[key] = function(*arguments, **keywords or {})
        return self.tensors[key]


def wait_before_loading(wait):
    """For an engine that does not use torch.compile."""
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    @wraps(UniProcExecutor, "_init_executor")
    def load(own, executor):
        wait()
        own(executor)


def wait_after_compiling(wait, config, batches):
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    shared = _SharedExperts(config)

    @wraps(UniProcExecutor, "_init_executor")
    def load(own, executor):
        with shared:
            own(executor)
        assert len(shared.tensors) == 2, "this vLLM makes its experts' weights in another way"

    @wraps(UniProcExecutor, "determine_available_memory")
    def compile_and_wait(own, executor):
        memory, worker = own(executor), executor.driver_worker
        for batch in batches:  # Triton compiles the experts' kernels for each
            worker.model_runner._dummy_run(batch, is_profile=True)
        torch.cuda.empty_cache()
        wait()
        addresses = {tensor.data_ptr() for tensor in shared.tensors.values()}
        for parameter in worker.get_model().parameters():
            if parameter.data_ptr() in addresses:
                parameter.data = parameter.data.clone()
        shared.tensors.clear()
        torch.cuda.empty_cache()
        return memory
