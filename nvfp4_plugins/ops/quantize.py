"""The quantizer as a torch operator."""

from typing import get_args

import torch
from torch import Tensor

from ..errors import SettingError, unknown
from ..format import BLOCK, Domain, QuantizedTensor
from .backend import backend, on_device

MAX_ROW = 32768
"""The widest supported row. The kernels hold a whole row in registers."""


def check_width(name: str, width: int) -> None:
    """Raises SettingError, which calls the size `name`, unless rows of this width can be quantized."""
    if width % BLOCK or not 0 < width <= MAX_ROW:
        raise SettingError(f"{name} is {width}: NVFP4 needs a multiple of {BLOCK}, at most {MAX_ROW}")


def quantize(x: Tensor, domain: Domain = "row", four_over_six: bool = False) -> QuantizedTensor:
    """Rounds x to BF16 and quantizes it along its last dimension, which must be a multiple of 16.

    One outer scale serves each `row`, each `expert` (the last two dimensions), or the whole `tensor`. Raises
    SettingError for an unsupported shape, dtype or domain.
    """
    if domain not in get_args(Domain):
        raise unknown("scale domain", domain, get_args(Domain))
    if not x.is_floating_point() or x.dim() < (2 if domain == "expert" else 1):
        raise SettingError(f"cannot quantize a {x.dtype} tensor of shape {tuple(x.shape)} by {domain}")
    check_width("the last dimension", x.shape[-1])
    return QuantizedTensor(*_quantize(readable(x), domain, four_over_six))


def readable(x: Tensor) -> Tensor:
    """Returns x as contiguous FP32 or BF16. The quantizers round FP32 to BF16 as they read it, which saves a copy."""
    return (x if x.dtype == torch.float32 else x.bfloat16()).detach().contiguous()


@torch.library.custom_op("nvfp4_plugins::quantize", mutates_args=())
def _quantize(x: Tensor, domain: str, four_over_six: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not x.numel():
        return _allocate(x, domain, four_over_six)
    with on_device(x):
        return tuple(backend("quantize", x.device).quantize(x, domain, four_over_six))


def _allocate(x: Tensor, domain: str, four_over_six: bool) -> tuple[Tensor, Tensor, Tensor]:
    return QuantizedTensor.empty(x.shape, x.device)[:]


_quantize.register_fake(_allocate)
