"""Seeded inputs for the checks. None of them touches the run's random state."""

import torch
from torch import Tensor

EXPERTS = 4


def heavy_tailed(device: torch.device, *shape: int) -> Tensor:
    """Returns BF16 values with outliers, as activations have. They depend only on the shape."""
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator)).bfloat16().to(device)


class Noise:
    """Generates a sequence of inputs from one seed."""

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
