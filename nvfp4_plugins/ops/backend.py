"""Chooses between the kernels and the reference."""

import contextlib
import functools
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

import torch

from .. import __version__
from ..errors import SettingError
from ..spec import ExecutionSpec

FP4_CORES = "FP4 tensor cores"


@functools.cache
def kernel_path(device: torch.device) -> str:
    """Returns `triton` for an NVIDIA GPU of sm_80 or later and `reference` for the CPU. Raises SettingError
    otherwise.
    """
    if device.type == "cpu":
        return "reference"
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        raise SettingError(f"no NVFP4 kernels for the device {device}: use an NVIDIA GPU of sm_80 or later, or the CPU")
    return "triton"


@functools.cache
def backend(name: str, device: torch.device) -> ModuleType:
    """Imports the module `name` from `kernels` or `reference`, so that Triton is loaded only where it runs."""
    return import_module(f"..{'kernels' if kernel_path(device) == 'triton' else 'reference'}.{name}", __package__)


def describe(device: torch.device, spec: ExecutionSpec | None = None) -> dict[str, str]:
    """Returns the versions and hardware facts that, together with the spec, determine this process's results."""
    facts = {"nvfp4-plugins": __version__, "kernel path": kernel_path(device), "torch": version("torch")}
    native = spec and kernel_path(device) == "triton" and backend("tensor_cores", device).is_native(spec, device)
    facts[FP4_CORES] = "used" if native else "not used"
    if device.type == "cuda":
        facts["compute capability"] = "{}.{}".format(*torch.cuda.get_device_capability(device))
        facts["triton"] = import_module("triton").__version__
    return facts


@contextlib.contextmanager
def on_device(tensor: torch.Tensor) -> Iterator[None]:
    """Makes the tensor's GPU the current device and turns autocast off.

    Triton launches on the current device wherever its arguments are, and a trainer's autocast would change rounding.
    """
    device = tensor.device
    if torch.is_autocast_enabled(device.type) or (tensor.is_cuda and device.index != torch.cuda.current_device()):
        with torch.cuda.device(device if tensor.is_cuda else -1), torch.autocast(device.type, enabled=False):
            yield
    else:
        yield
