"""The 8-bit KV cache: its rotation, its rounding and the layout of its codes."""

import torch
from torch import Tensor

LARGEST_CODE = 127
SMALLEST_SCALE = 2.0**-100


def hadamard(x: Tensor) -> Tensor:
    """Rotates [..., size] in FP32, in blocks of the largest power of two that divides the size.

    That spreads a few very large channels over all the others. The rotation is its own inverse and transpose.
    """
    size, y = x.shape[-1], x.float()
    block = size & -size
    for bit in range(block.bit_length() - 1):
        a, b = y.unflatten(-1, (-1, 2, 1 << bit)).unbind(-2)
        y = torch.stack([a + b, a - b], -2).flatten(-3)
    return y * block**-0.5


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes [..., size] to codes, held as FP32 whole numbers from -127 to 127, and BF16 scales of [...]."""
    x = x.float()
    scales = (x.abs().amax(-1) * (1 / LARGEST_CODE)).clamp(min=SMALLEST_SCALE).bfloat16()
    return (x * scales.float().reciprocal()[..., None]).round(), scales


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """Returns BF16 [..., size] from the results of `quantize`."""
    return (codes * scales[..., None]).bfloat16()


def pack(codes: Tensor) -> Tensor:
    """Packs codes into int8 [..., size]. Each 16 bits hold codes i and i + size / 2, as sign and magnitude.

    The first has its sign in bit 15 and its magnitude in bits 0 to 6, so masking the rest leaves a subnormal BF16. The
    second is read the same way after swapping the two bytes.
    """
    first, second = ((half.abs().int() & 0x7F, half.signbit().int() << 7) for half in codes.chunk(2, -1))
    return torch.stack([first[0] | second[1], second[0] | first[1]], -1).flatten(-2).to(torch.uint8).view(torch.int8)


def unpack(packed: Tensor) -> Tensor:
    """Undoes `pack`, and returns the codes as FP32."""
    low, high = packed.unflatten(-1, (-1, 2)).unbind(-1)
    halves = (((magnitude & 0x7F).float(), sign < 0) for magnitude, sign in ((low, high), (high, low)))
    return torch.cat([torch.where(negative, -magnitude, magnitude) for magnitude, negative in halves], -1)


def as_cached(x: Tensor, rotate: bool, to_codes: bool) -> Tensor:
    """Returns BF16 heads [tokens, heads, size] after the 8-bit cache's rotation, its rounding (`to_codes`) or both."""
    y = hadamard(x) if rotate else x
    return dequantize(*quantize(y)) if to_codes else y.bfloat16()
