"""The NVFP4 format: E2M1 codes, an E4M3 scale per block of 16, and an FP32 outer scale."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

BLOCK = 16
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

Domain = Literal["row", "expert", "tensor"]


class QuantizedTensor(NamedTuple):
    """A tensor of shape [..., K]. Each value is code * block scale * outer scale."""

    codes: Tensor
    """uint8 [..., K/2]. Element 2j is in the low nibble, and bit 3 is the sign."""
    block_scales: Tensor
    """float8_e4m3fn [..., K/16], row-major."""
    outer_scale: Tensor
    """float32 [...], one per row. Rows of one expert or tensor repeat it. NaN marks non-finite input."""

    @classmethod
    def empty(cls, shape: Sequence[int], device: torch.device | None = None) -> "QuantizedTensor":
        *lead, k = shape
        return cls(
            torch.empty(*lead, k // 2, dtype=torch.uint8, device=device),
            torch.empty(*lead, k // BLOCK, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(lead, dtype=torch.float32, device=device),
        )

    def block_values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Code times block scale, which is exact in BF16 and wider."""
        values = torch.tensor(E2M1_VALUES, dtype=dtype, device=self.codes.device)
        values = torch.cat([values, -values])
        pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)
        blocks = pairs.index_select(0, self.codes.flatten().int()).view(*self.block_scales.shape, BLOCK)
        return blocks.mul_(self.block_scales.to(dtype).unsqueeze(-1)).flatten(-2)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.block_values() * self.outer_scale.unsqueeze(-1)).to(dtype)

    def select(self, index: int | slice) -> "QuantizedTensor":
        return QuantizedTensor(*(part[index] for part in self))


Weight = QuantizedTensor | Tensor
"""An expert weight as a sampler holds it: packed, or BF16 in the layers that stay so."""


def weight_parts(weight: Weight) -> list[Tensor]:
    return list(weight) if isinstance(weight, QuantizedTensor) else [weight]


def weight_from_parts(parts: list[Tensor]) -> Weight:
    return parts[0] if len(parts) == 1 else QuantizedTensor(*parts)


def named_parts(weight: Weight) -> dict[str, Tensor]:
    """The parts as they are stored and sent. Block scales go as bytes, as collectives know no FP8."""
    if isinstance(weight, QuantizedTensor):
        return weight._replace(block_scales=weight.block_scales.view(torch.uint8))._asdict()
    return {"bf16": weight}
