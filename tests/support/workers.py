"""What tests run inside vLLM's workers, which must be able to import it."""

from pathlib import Path

import torch
from one_gpu import note_graph_replays

from nvfp4_plugins.samplers.weights import expert_stores


def receive(worker, tensors):
    """Returns the experts that this rank holds."""
    from nvfp4_plugins.samplers.vllm.sync import receiver_of

    receiver_of(worker).receive(tensors)
    receiver_of(worker).finish()
    return list(expert_stores(worker.get_model())[0].held)


def on_rank(worker, rank, function, *arguments):
    """Calls `function` on the workers of one data-parallel rank, as vLLM sends an RPC to all of them."""
    if worker.parallel_config.data_parallel_rank == rank:
        function(worker, *arguments)


def take(worker, path, tensors=None):
    """Loads the first `tensors` of a saved stream, without saying that the update has ended."""
    from nvfp4_plugins.samplers.vllm.sync import receiver_of

    receiver_of(worker).receive(torch.load(path)[:tensors])


def negate_experts(worker):
    expert_stores(worker.get_model())[0].parts()["down_proj", "codes"].data ^= 0x88


def note_replays(worker, folder):
    note_graph_replays(Path(folder), worker.parallel_config.data_parallel_rank)


def pad_as_for_graphs(worker, sizes):
    """Has vLLM dispatch, pad and describe its batches as for CUDA graphs of these sizes. The CPU runs them eagerly."""
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import get_forward_context

    from nvfp4_plugins.samplers.exchange import Exchange

    compilation, mode = worker.vllm_config.compilation_config, CUDAGraphMode.FULL_DECODE_ONLY
    compilation.cudagraph_mode, compilation.cudagraph_capture_sizes = mode, list(sizes)
    compilation.max_cudagraph_capture_size = max(sizes)
    worker.model_runner.cudagraph_dispatcher.initialize_cudagraph_keys(mode, 1)
    worker.steps, call = set(), Exchange.__call__

    def watched(exchange, store, hidden, *routing):
        padded = get_forward_context().dp_metadata.num_tokens_across_dp_cpu[worker.parallel_config.data_parallel_rank]
        worker.steps.add((exchange.capacity, len(hidden), int(padded)))
        return call(exchange, store, hidden, *routing)

    Exchange.__call__ = watched
