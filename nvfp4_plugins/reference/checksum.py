"""The checksum of a run of 32-bit words. All arithmetic is on int64 and wraps around.

Each row of words is multiplied with pseudo-random keys, one per column. The words are half as wide as the sum, so the
change of a word's top bit still reaches 33 bits of it. Each row's sum is mixed with the row's number, and the results
are added.
"""

import numpy
import torch
from torch import Tensor

ROW = 1024
STRIDE, FIRST_FACTOR, SECOND_FACTOR = 0x4CF5AD432745937F, 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def _mix(x: numpy.ndarray) -> numpy.ndarray:
    x = (x ^ ((x >> 33) & 0x7FFFFFFF)) * FIRST_FACTOR
    x = (x ^ ((x >> 33) & 0x7FFFFFFF)) * SECOND_FACTOR
    return x ^ ((x >> 33) & 0x7FFFFFFF)


_KEYS = _mix(numpy.arange(1, ROW + 1, dtype=numpy.int64) * STRIDE) | 1


def checksum(words: Tensor) -> Tensor:
    """Returns the int64 checksum of int32 words. It uses NumPy because torch would make an int64 copy of them all."""
    # `words.numpy()` would keep FSDP from ever freeing the tensor's storage.
    values, rows = numpy.from_dlpack(words), len(words) // ROW
    sums = numpy.einsum("ij,j->i", values[: rows * ROW].reshape(rows, ROW), _KEYS)
    if len(rest := values[rows * ROW :]):
        sums = numpy.append(sums, rest @ _KEYS[: len(rest)])
    return torch.tensor(int(_mix(sums + numpy.arange(1, len(sums) + 1) * STRIDE).sum()), device=words.device)
