"""Timing on the GPU, and the GPU's own ceilings."""

import contextlib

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


@contextlib.contextmanager
def profiled(title, steps=1):
    """Prints the slowest kernels of one step. The profiler slows every later launch, so time things first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    total, count = (sum(getattr(kernel, name) for kernel in kernels) / steps for name in ("device_time_total", "count"))
    print(f"\n{title}: {total / 1e3:.2f} ms in {count:.0f} kernels")
    for kernel in kernels[:18]:
        print(f"{kernel.device_time_total / steps:9.0f} us {kernel.count / steps:4.0f} x {kernel.key[:48]}", flush=True)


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
