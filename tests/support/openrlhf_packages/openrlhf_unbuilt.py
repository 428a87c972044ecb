"""Lets OpenRLHF run without DeepSpeed's compiled operators, and on the CPU if there is no GPU."""

from importlib import import_module
from typing import Any

import deepspeed
import torch
from torch import distributed

from nvfp4_plugins.patch_points import wraps


@wraps(deepspeed, "initialize")
def _(initialize: Any, **arguments: Any) -> Any:
    if optimizer := arguments["config"].get("optimizer"):
        optimizer["params"]["torch_adam"] = True
    return initialize(**arguments)


class _Cpu(str):
    """The device name `cpu`, which formats as `0` so that the replay buffer's unused `cuda:N` still parses."""

    def __format__(self, specification: str) -> str:
        return "0"


def _without_gpu() -> None:
    from nvfp4_plugins.standins import openrlhf_group  # noqa: F401

    backend: Any = import_module("deepspeed.comm.torch")
    backend.build_shm_op = lambda: None
    for name, value in {"current_device": _Cpu("cpu"), "set_device": None, "synchronize": None}.items():
        setattr(torch.cuda, name, lambda *arguments, value=value: value)

    @wraps(backend.TorchBackend, "all_gather_into_tensor")
    def _(gather: Any, *arguments: Any, **keywords: Any) -> Any:
        """Waits for each all-gather. ZeRO-3 waits only for the last, but Gloo, unlike NCCL, may reorder them."""
        if work := gather(*arguments, **keywords):
            work.wait()
        return work

    @wraps(distributed.DeviceMesh, "__init__")
    def _(make: Any, mesh: Any, device_type: str, *arguments: Any, **keywords: Any) -> None:
        make(mesh, "cpu", *arguments, **keywords)


if not torch.cuda.is_available():
    _without_gpu()
