"""The NVFP4 format: E2M1 codes, an E4M3 scale per block of 16, and an FP32 outer scale."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

BLOCK = 16
TILE_ROWS, TILE_VALUES = 128, 64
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
        """Allocates uninitialized storage for a tensor of shape [..., K]."""
        *lead, k = shape
        return cls(
            torch.empty(*lead, k // 2, dtype=torch.uint8, device=device),
            torch.empty(*lead, k // BLOCK, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(lead, dtype=torch.float32, device=device),
        )

    def block_values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns code * block scale as [..., K], without the outer scale. The result is exact in BF16 and wider."""
        values = torch.tensor(E2M1_VALUES, dtype=dtype, device=self.codes.device)
        values = torch.cat([values, -values])
        pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)
        blocks = pairs.index_select(0, self.codes.flatten().int()).view(*self.block_scales.shape, BLOCK)
        return blocks.mul_(self.block_scales.to(dtype).unsqueeze(-1)).flatten(-2)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the values as [..., K], computed in FP32 and then cast to `dtype`."""
        return (self.block_values() * self.outer_scale.unsqueeze(-1)).to(dtype)


class PackedWeight(NamedTuple):
    """Quantized experts of shape [E, N, K], in the layout that kernels read, samplers hold and the sync sends.

    Tiles of 128 rows by 64 values are contiguous, so a GEMM streams them in whole cache lines. Zeros pad the edges.
    """

    codes: Tensor
    """uint8 [E, N/128, K/64, 128, 32]"""
    block_scales: Tensor
    """uint8 [E, N/128, K/64, 128, 4], the bits of E4M3."""
    outer_scale: Tensor
    """float32 [E, N]"""

    @classmethod
    def empty(cls, shape: Sequence[int], device: torch.device | None = None) -> "PackedWeight":
        """Allocates storage for [E, N, K]. The padding is zero, and the rest is left for the caller to fill."""
        experts, n, k = shape
        new = torch.zeros if n % TILE_ROWS or k % TILE_VALUES else torch.empty
        tiles = experts, -(-n // TILE_ROWS), -(-k // TILE_VALUES), TILE_ROWS
        return cls(
            new(*tiles, TILE_VALUES // 2, dtype=torch.uint8, device=device),
            new(*tiles, TILE_VALUES // BLOCK, dtype=torch.uint8, device=device),
            torch.empty(experts, n, dtype=torch.float32, device=device),
        )

    @classmethod
    def tiled(cls, weight: QuantizedTensor) -> "PackedWeight":
        """Rearranges a row-major quantized [E, N, K] into tiles."""

        def tile(part: Tensor, width: int) -> Tensor:
            padded = torch.nn.functional.pad(part, (0, -part.shape[2] % width, 0, -part.shape[1] % TILE_ROWS))
            return padded.unflatten(2, (-1, width)).unflatten(1, (-1, TILE_ROWS)).transpose(2, 3).contiguous()

        scales = tile(weight.block_scales.view(torch.uint8), TILE_VALUES // BLOCK)
        return cls(tile(weight.codes, TILE_VALUES // 2), scales, weight.outer_scale)

    def expert(self, index: int, k: int) -> QuantizedTensor:
        """Returns one expert as a row-major [N, K], undoing `tiled`. `k` is the width without padding."""
        n = self.outer_scale.shape[1]
        codes, scales = (part[index].transpose(1, 2).flatten(2).flatten(0, 1)[:n] for part in self[:2])
        scales = scales[:, : k // BLOCK].view(torch.float8_e4m3fn)
        return QuantizedTensor(codes[:, : k // 2], scales, self.outer_scale[index])


Weight = PackedWeight | Tensor
"""An expert weight as a sampler holds it: packed, or a BF16 tensor in the layers that are not quantized."""


def experts_and_rows(weight: Weight) -> tuple[int, int]:
    """Returns E and N of a weight of shape [E, N, K]."""
    experts, rows = (weight.outer_scale if isinstance(weight, PackedWeight) else weight).shape[:2]
    return experts, rows


def named_parts(weight: Weight) -> dict[str, Tensor]:
    """Returns the tensors that store a weight, by name: three if it is packed, and one if it is BF16."""
    return weight._asdict() if isinstance(weight, PackedWeight) else {"bf16": weight}


def weight_parts(weight: Weight) -> list[Tensor]:
    """Flattens a weight into a list of tensors, which a torch operator can take."""
    return list(named_parts(weight).values())


def weight_from_parts(parts: list[Tensor]) -> Weight:
    """Rebuilds a weight from the result of `weight_parts`."""
    return parts[0] if len(parts) == 1 else PackedWeight(*parts)
