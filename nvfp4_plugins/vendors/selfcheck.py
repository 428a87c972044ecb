"""Compares a vendor library's kernels with ours on the user's GPU, before any of their results is used."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..errors import SettingError
from ..format import Domain, QuantizedTensor
from ..ops.quantize import quantize
from ..spec import ExecutionSpec
from .settings import OWN_KERNELS

EXPERTS = 4


class Noise:
    """Generates seeded test inputs without touching the run's random state."""

    def __init__(self, device: torch.device) -> None:
        self._generator, self._device = torch.Generator().manual_seed(0), device

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self._device)

    def rows(self, count: int, width: int) -> Tensor:
        """Returns BF16 [count, width] whose rows differ in magnitude, so that a wrongly shared outer scale shows."""
        return (self.normal(count, width) * (self.normal(count, 1) / 2).exp()).bfloat16()

    def weights(self, hidden: int, inner: int) -> tuple[Tensor, Tensor]:
        """Returns BF16 weights [E, 2I, H] and [E, H, I] whose experts differ in magnitude."""
        sizes = torch.linspace(0.5, 2, EXPERTS, dtype=torch.float32, device=self._device).view(-1, 1, 1)
        gate_up = self.normal(EXPERTS, 2 * inner, hidden) * sizes / hidden**0.5
        return gate_up.bfloat16(), (self.normal(EXPERTS, hidden, inner) / sizes / inner**0.5).bfloat16()


def differing_bytes(ours: QuantizedTensor, codes: Tensor, block_scales: Tensor) -> int:
    """Counts the bytes of codes and block scales that differ. It ignores the sign of zero, which affects no matmul."""

    def unsigned_zeros(packed: Tensor) -> Tensor:
        nibbles = torch.stack([packed & 15, packed >> 4])
        return nibbles.masked_fill(nibbles == 8, 0)

    in_codes = (unsigned_zeros(ours.codes) != unsigned_zeros(codes)).any(0).sum()
    return int(in_codes + (ours.block_scales.view(torch.uint8) != block_scales.view(torch.uint8)).sum())


def check_quantizer(
    name: str, theirs: Callable[[Tensor], tuple[Tensor, Tensor]], domain: Domain, spec: ExecutionSpec, noise: Noise
) -> None:
    """Raises SettingError unless `theirs`, which returns codes and row-major block scales, matches our bytes.

    It tries several inputs, because a different order of operations can give the same result for one amax.
    """
    for _ in range(8):
        x = noise.rows(128, 1024)
        if count := differing_bytes(quantize(x, domain, spec.four_over_six), *theirs(x)):
            raise _failure(name, f"{count} bytes differ from ours")


def check_close(name: str, got: Tensor, allowed: Iterable[Tensor], tolerance: float) -> None:
    """Raises SettingError unless `got` is within `tolerance`, in relative L2 distance, of an `allowed` result."""
    error = min(float((got.detach().float() - want.detach()).norm() / want.detach().float().norm()) for want in allowed)
    if not error <= tolerance:
        raise _failure(name, f"it is {error:.1%} away from ours, and {tolerance:.0%} is allowed")


def _failure(name: str, finding: str) -> SettingError:
    return SettingError(f"{name} failed its check on this GPU: {finding}. Try another release, or {OWN_KERNELS}")
