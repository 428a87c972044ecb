"""The comparisons that the checks share."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..format import Domain, QuantizedTensor
from ..ops.quantize import quantize
from ..spec import ExecutionSpec
from .inputs import Noise


def distance(ours: Tensor, theirs: Tensor) -> float:
    """Returns the L2 distance relative to the norm of `theirs`. A NaN counts as infinitely far."""
    ours, theirs = ours.double().cpu(), theirs.double().cpu()
    return 0.0 if torch.equal(ours, theirs) else ((ours - theirs).norm() / theirs.norm()).nan_to_num(torch.inf).item()


def differing_bytes(ours: QuantizedTensor, codes: Tensor, block_scales: Tensor) -> int:
    """Counts the bytes of codes and block scales that differ. It ignores the sign of zero, which affects no matmul."""

    def unsigned_zeros(packed: Tensor) -> Tensor:
        nibbles = torch.stack([packed & 15, packed >> 4])
        return nibbles.masked_fill(nibbles == 8, 0)

    in_codes = (unsigned_zeros(ours.codes) != unsigned_zeros(codes)).any(0).sum()
    return int(in_codes + (ours.block_scales.view(torch.uint8) != block_scales.view(torch.uint8)).sum())


def quantizer_fault(
    theirs: Callable[[Tensor], tuple[Tensor, Tensor]], domain: Domain, spec: ExecutionSpec, noise: Noise
) -> str | None:
    """Checks that `theirs`, which returns codes and row-major block scales, matches our bytes.

    It tries several inputs, because a different order of operations can give the same result for one amax.
    """
    for _ in range(8):
        x = noise.rows(128, 1024)
        if count := differing_bytes(quantize(x, domain, spec.four_over_six), *theirs(x)):
            return f"{count} bytes differ from ours"
    return None


def result_fault(got: Tensor, allowed: Iterable[Tensor], tolerance: float) -> str | None:
    """Checks that `got` is within `tolerance`, in relative L2 distance, of an `allowed` result."""
    error = min(distance(got.detach(), want.detach()) for want in allowed)
    if error <= tolerance:
        return None
    return f"it differs from the reference by {100 * error:.3g}%, and {100 * tolerance:.3g}% is allowed"


def batch_fault(run: Callable[..., Tensor], *inputs: Tensor) -> str | None:
    """Checks that `run` gives the first rows of its inputs the same bits in batches of several sizes."""
    whole = run(*inputs)
    same = all(torch.equal(run(*(x[:count] for x in inputs)), whole[:count]) for count in (1, 40, 100, 200))
    return None if same else "a token depends on its batch"
