"""Timing on the GPU, and the GPU's own ceilings."""

import torch
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel


def microseconds(run, milliseconds=40):
    """The median time of a call, over about that many milliseconds. L2 is flushed before each."""
    return 1e3 * triton.testing.do_bench(run, warmup=5, rep=milliseconds, return_mode="median")


def graph_microseconds(calls):
    """The mean time of the calls, replayed as one CUDA graph."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return microseconds(graph.replay) / len(calls)


def fastest_attention():
    """A context in which PyTorch prefers cuDNN's attention, its fastest on Hopper. Only some releases do."""
    on_gpu = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    return sdpa_kernel(on_gpu if torch.cuda.is_available() else [SDPBackend.MATH], set_priority=True)


def ceilings():
    """Bytes (read plus written) and BF16 operations per microsecond."""
    source = torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda")
    target, square = torch.empty_like(source), torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    return {
        "gpu": torch.cuda.get_device_name(),
        "bytes_per_us": 2 * source.nbytes / microseconds(lambda: target.copy_(source)),
        "flops_per_us": 2 * 8192**3 / microseconds(lambda: square @ square),
    }
