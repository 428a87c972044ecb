"""Launches the delta net's forward kernels."""

import torch
from torch import Tensor

from ...operands import DELTA_CHUNK, DeltaCache, DeltaWeights
from ...sequences import Sequences
from .. import launch
from . import rule
from .chunks import Batch, batch_of
from .convolution import convolve

# Pipelining is off because `invert` reads what its loop's previous iteration wrote, and would fetch it too early.
_EXACT = {"enable_fp_fusion": False, "num_stages": 1}
STATE_WRITER = {"BV": 16, "num_warps": 2}
"""Settings for the scans that write each chunk's state. Triton 3.6 miscompiles them with wgmma; two warps avoid it."""
Heads = tuple[Tensor, Tensor, Tensor]
"""Queries, keys and values in one BF16 [tokens, channels], and the FP32 log-decays and strengths, [tokens, heads]."""


class Launches:
    """Launches the kernels that the forward and backward passes share, for one input x, BF16 [tokens, channels]."""

    def __init__(self, x: Tensor, heads: int, size: int, batch: Batch, cached: bool) -> None:
        self.x, self.heads, self.size, self.batch, self._cached = x, heads, size, batch, cached
        self.parts, self.columns = x.shape[1] // size, min(size, 32)
        self.shape = (self.parts - heads) // 2, heads, size

    def convolve(self, a: Tensor, b: Tensor, weights: DeltaWeights, decode: bool = False) -> Heads:
        """Runs the convolution and computes the gates from `a` and `b`, each [tokens, heads]."""
        x = self.x
        found = x.new_empty(x.shape), *(x.new_empty(a.shape, dtype=torch.float32) for _ in range(2))
        convolve[len(self.batch.OWNERS), self.parts](
            x, a, b, *weights, *found, self.batch, x.stride(0), a.stride(0), b.stride(0), weights.taps.shape[1], decode,
            *self.shape, self._cached, num_warps=1 if decode else 8, **_EXACT,
        )  # fmt: skip
        return found[0], found[1], found[2]

    def invert(self, heads: Heads) -> Tensor:
        """Returns each token's row of its chunk's triangular inverse, as BF16 [tokens, heads, DELTA_CHUNK]."""
        inverse, grid = self.x.new_empty(len(self.x), self.heads, DELTA_CHUNK), (len(self.batch.OWNERS), self.heads)
        rule.invert[grid](*heads, inverse, self.batch, *self.shape, self._cached, num_warps=2, **_EXACT)
        return inverse

    def scan(self, heads: Heads, inverse: Tensor, out: Tensor, states: Tensor | None = None) -> None:
        """Writes the outputs to `out`, BF16 [tokens, heads, size].

        Given `states`, BF16 [tiles, heads, size, size], it writes each tile's starting state there, and `out` receives
        the `values` of the package's formulas instead.
        """
        settings = {"BV": self.columns} if states is None else STATE_WRITER
        grid = len(self.batch.COUNTS), self.heads, self.size // settings["BV"]
        rule.scan[grid](*heads, inverse, out, states, self.batch, *self.shape, self._cached, **settings, **_EXACT)


def forward(
    x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, size: int, sequences: Sequences, cache: DeltaCache | None
) -> Tensor:
    """Returns the outputs [tokens, heads, size], and updates any `cache`. See `reference.delta_net.forward`."""
    decode, count = cache is not None and sequences.longest_query == 1, len(sequences.key_counts)
    run = Launches(x, a.shape[1], size, batch_of(x, sequences, cache, not decode), cache is not None)
    heads, out = run.convolve(a, b, weights, decode), x.new_zeros(len(x), run.heads, size)
    if decode:
        rule.step[count, run.heads](
            *heads, out, run.batch, *run.shape, run.columns, launch._is_hopper(x.device), **_EXACT
        )
        return out
    inverse = run.invert(heads)
    run.scan(heads, inverse, out)
    if cache is not None:
        rule.keep[count, run.parts](x, *heads[:2], inverse, run.batch, x.stride(0), weights.taps.shape[1], *run.shape)
    return out
