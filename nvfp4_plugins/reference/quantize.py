"""The quantizer. Each operation is one FP32 rounding, so their order is part of the definition."""

import torch
from torch import Tensor

from ..format import BLOCK, Domain, PackedWeight, QuantizedTensor

FLT_MAX = torch.finfo(torch.float32).max
_CHUNK = 1 << 18  # elements at a time, to keep the FP32 temporaries in cache


def domain_amax(x: Tensor, domain: Domain) -> Tensor:
    """Returns the largest magnitude in each row's scale domain, rounded to BF16, as FP32 of shape x.shape[:-1]."""
    dims = {"row": (-1,), "expert": (-2, -1), "tensor": tuple(range(x.dim()))}[domain]
    amax = torch.maximum(x.amax(dims, keepdim=True), -x.amin(dims, keepdim=True)).abs()
    return amax.bfloat16().float().squeeze(-1).expand(x.shape[:-1]).contiguous()


def quantize(x: Tensor, domain: Domain, four_over_six: bool) -> QuantizedTensor:
    """Quantizes x [..., K] to NVFP4, with one outer scale per `domain`."""
    rows, amax = x.reshape(-1, x.shape[-1]), domain_amax(x, domain).reshape(-1, 1, 1)
    step = max(1, _CHUNK // x.shape[-1]) if x.is_cpu else len(rows)
    chunks = [_quantize_rows(*chunk, four_over_six) for chunk in zip(rows.split(step), amax.split(step))]
    codes, scales, outer = (torch.cat(part) for part in zip(*chunks))
    lead = x.shape[:-1]
    return QuantizedTensor(codes.view(*lead, -1), scales.view(*lead, -1), outer.view(lead))


def pack(weight: Tensor, domain: Domain, four_over_six: bool) -> PackedWeight:
    """Quantizes expert weights [E, N, K] into the tiled layout."""
    return PackedWeight.tiled(quantize(weight, domain, four_over_six))


def _quantize_rows(rows: Tensor, amax: Tensor, four_over_six: bool) -> tuple[Tensor, Tensor, Tensor]:
    finite = amax.isfinite()
    x = torch.where(finite, rows.bfloat16().float().unflatten(-1, (-1, BLOCK)), 0.0)
    amax = torch.where(finite, amax, 0.0)
    block_amax = x.abs().amax(-1, keepdim=True)
    encode = _divide(1536.0 if four_over_six else 2688.0, amax).clamp(max=FLT_MAX)
    decode = _divide(1.0, encode)

    if four_over_six:
        target = _divide(block_amax, 6.0) * encode
        scale, values = _round_block(x, target, decode)
        scale4, values4 = _round_block(x, target * 1.5, decode)
        better = _squared_error(x, values4 * scale4, amax) < _squared_error(x, values * scale, amax)
        scale, values = torch.where(better, scale4, scale), torch.where(better, values4, values)
    else:
        scale, values = _round_block(x, block_amax * (encode * _divide(torch.ones_like(encode), 6.0)), decode)

    # A code is linear in its value from 0 to 2, from 2 to 4 and from 4 to 6.
    size = values.abs()
    codes = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).to(torch.uint8)
    codes |= values.signbit().to(torch.uint8) << 3
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    return packed, scale.to(torch.float8_e4m3fn), torch.where(finite, decode, torch.nan)


def _round_block(x: Tensor, target: Tensor, decode: Tensor) -> tuple[Tensor, Tensor]:
    """The block scale nearest to the target, and x on the E2M1 grid under it."""
    scale = target.clamp(max=448.0).to(torch.float8_e4m3fn).float()
    y = (x * _divide(1.0, scale * decode).clamp(max=FLT_MAX)).clamp_(-6.0, 6.0)
    # The grid's step is 0.5 below 2, 1 below 4, and 2 above. `round` takes ties to the even code.
    step = (y.abs() / 2).floor_().clamp_(0.5, 2.0)
    return scale, (y / step).round_().mul_(step)


def _squared_error(x: Tensor, block_values: Tensor, amax: Tensor) -> Tensor:
    error = _divide(block_values * amax, 1536.0) - x
    total = torch.zeros_like(error[..., :1])
    for term in (error * error).split(1, -1):
        total = total + term
    return total


def _divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """IEEE division. With a Python number on either side torch may multiply by a reciprocal."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    return torch.div(*(side if isinstance(side, Tensor) else torch.full_like(like, side) for side in (a, b)))
