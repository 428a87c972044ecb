"""A CPU platform for verl. `VERL_USE_EXTERNAL_MODULES` imports it."""

import contextlib
import functools
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from verl.plugin.platform.platform_base import PlatformBase
from verl.plugin.platform.platform_manager import PlatformRegistry

from . import unpinned  # noqa: F401


def _returning(value: Any) -> Any:
    return lambda *arguments, **keywords: value


_IDLE = ("empty_cache", "ipc_collect", "set_device", "synchronize")
_COUNTERS = ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved")


@PlatformRegistry.register(platform="cpu")
class Platform(PlatformBase):
    """Presents the CPU to verl as a single device, with Gloo for communication."""

    device_name, vendor_name = "cpu", "generic"
    device_module = SimpleNamespace(
        **dict.fromkeys(_IDLE, _returning(None)),
        **dict.fromkeys(_COUNTERS, _returning(0)),
        is_available=_returning(False),
        device_count=_returning(1),
        current_device=_returning("cpu"),
        get_device_name=_returning("CPU"),
        mem_get_info=lambda *device: (psutil.virtual_memory().available, psutil.virtual_memory().total),
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
        manual_seed=torch.manual_seed,
        manual_seed_all=torch.manual_seed,
    )
    is_available = _returning(True)
    current_device = _returning("cpu")  # verl passes this to `.to()`, where a number would mean CUDA
    device_count = _returning(1)
    get_device_capability = _returning((None, None))
    communication_backend_name = _returning("gloo")
    is_ipc_supported = _returning(False)  # so weights go through shared memory
    nvtx_range = _returning(contextlib.nullcontext())
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    set_device = synchronize = set_allocator_settings = empty_cache = _returning(None)
    profiler_start = profiler_stop = cudart = _returning(None)
    # Ray is told that there are GPUs, and only counts them.
    ray_resource_name = _returning("GPU")
    visible_devices_envvar = _returning("CUDA_VISIBLE_DEVICES")
    ray_noset_envvars = _returning(["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"])


def _init_gloo(init: Any, backend: str | None = None, *arguments: Any, **keywords: Any) -> None:
    """Initializes Gloo once. verl names a backend for the CPU and one for the device, and torch rejects duplicates."""
    init("gloo" if backend == "cpu:gloo,cpu:gloo" else backend, *arguments, **keywords)


def _all_to_all(outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: Any, async_op: bool) -> None:
    """Implements the all-to-all of tensor lists for Ulysses, as Gloo has only `all_to_all_single`."""
    received = torch.stack(outputs)
    torch.distributed.all_to_all_single(received, torch.stack(inputs), group=group)
    outputs[:] = received.unbind()


torch.distributed.init_process_group = functools.partial(_init_gloo, torch.distributed.init_process_group)
torch.distributed.all_to_all = _all_to_all  # type: ignore[assignment]
torch.cuda.synchronize = _returning(None)  # the nixl engine calls it for buffers on the CPU too
# SGLang's sync shares tensors with processes that are not its children, and would tag each with a GPU's UUID.
torch.multiprocessing.set_sharing_strategy("file_system")
vars(torch.multiprocessing.reductions)["_reduce_tensor_original"] = None
