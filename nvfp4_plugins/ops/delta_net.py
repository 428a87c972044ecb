"""The gated delta net with its convolution. Its output does not depend on the batch or on how a sequence is split."""

from typing import Any

import torch
from torch import Tensor

from ..operands import DELTA_CHUNK, DeltaCache, DeltaWeights
from ..sequences import Sequences
from .backend import backend, on_device

HEAD_SIZES = (16, 32, 64, 128)


class _DeltaNet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, size: int, sequences: Sequences, cache: DeltaCache | None, *tensors: Tensor) -> Tensor:
        x, a, b, *weights = tensors
        ctx.save_for_backward(*tensors)
        ctx.arguments, ctx.cached = (size, sequences), cache is not None
        with on_device(x):
            return backend("delta_net", x.device).forward(x, a, b, DeltaWeights(*weights), size, sequences, cache)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, a, b, *weights), (size, sequences) = ctx.saved_tensors, ctx.arguments
        if ctx.cached and (sequences.key_counts > sequences.query_starts.diff()).any():
            raise NotImplementedError("a strict delta net has no gradient through its cache: pass use_cache=False")
        with on_device(x):
            run = backend("delta_net", x.device).backward
            return None, None, None, *run(grad.contiguous(), x, a, b, DeltaWeights(*weights), size, sequences)


def delta_net(
    x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, size: int, sequences: Sequences,
    cache: DeltaCache | None = None,
) -> Tensor:  # fmt: skip
    """Runs the convolution and the gated delta rule. Returns BF16 [tokens, heads, size], with zeros for padding.

    `x` is the convolution's input, [tokens, channels]. `a` and `b`, [tokens, heads], set the decay and the write
    strength. All three are BF16, and may be column ranges of one matrix. `sequences.key_counts` gives each sequence's
    length so far; its tokens from before this batch must have passed through `cache`.
    """
    return _DeltaNet.apply(size, sequences, cache, x, a, b, *(weight.bfloat16().contiguous() for weight in weights))


def draft_room(position: int) -> int:
    """Returns how many drafted tokens may follow the token at `position` through a cache.

    A later batch takes tokens back by starting before them. That works until a chunk's last token replaces the state.
    """
    return max(0, DELTA_CHUNK - 2 - position % DELTA_CHUNK)


def spare_taps(drafts: int) -> int:
    """Returns how many more of the convolution's inputs a cache must hold to take back `drafts` tokens."""
    return max(0, drafts - 1)


def with_spare_taps(weights: DeltaWeights, drafts: int) -> DeltaWeights:
    """Adds taps of zero for older inputs. They change no bit of the result, and the cache keeps an input per tap."""
    spare = spare_taps(drafts)
    return weights._replace(taps=torch.nn.functional.pad(weights.taps, (spare, 0))) if spare else weights
