"""Min-p, top-k and top-p with the same kept tokens and the same bits in learner and sampler."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..truncation import Truncation
from . import strict
from .backend import backend, on_device


def truncate(
    logits: Tensor, top_k: Tensor | None = None, top_p: Tensor | None = None, min_p: Tensor | None = None
) -> Tensor:
    """For the sampler: sets the logits that `Truncation` drops to -inf, in place, and returns them.

    `logits` are FP32 [rows, vocabulary] with contiguous rows, and already divided by the temperature. Each setting
    has a value for every row: FP32, or an integer for `top_k`.
    """
    if (top_k is None and top_p is None and min_p is None) or not len(logits):
        return logits
    settings = (None if value is None else value.contiguous() for value in (min_p, top_k, top_p))
    with on_device(logits):
        backend("truncation", logits.device).truncate(logits, *settings)
    return logits


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, temperature: float, limit: int, truncation: Truncation
    ) -> tuple[Tensor, Tensor]:
        used = truncation.settings()
        settings = (
            logits.new_full((1,), used[name], dtype=dtype) if name in used else None
            for name, dtype in zip(Truncation._fields, (torch.float32, torch.int32, torch.float32))
        )
        with on_device(logits):
            _, entropy, lse = backend("strict", logits.device).score(logits, labels, temperature, limit)
            logprob, *kept = backend("truncation", logits.device).score(logits, labels, temperature, limit, *settings)
        ctx.save_for_backward(logits, labels, entropy, lse, *kept)
        ctx.arguments = temperature, limit
        return logprob, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        run = backend("truncation", grads[0].device).score_backward
        with on_device(grads[0]):
            d_logits = run(*(grad.contiguous() for grad in grads), *ctx.saved_tensors, *ctx.arguments)
        return d_logits, None, None, None, None


def score(
    logits: Tensor, labels: Tensor, temperature: float = 1.0, limit: int | None = None, *, truncation: Truncation
) -> tuple[Tensor, Tensor]:
    """For the learner: `strict.score` for a sampler that truncates. Logits are [tokens, vocabulary].

    A label that the truncation would drop is kept too, so its log-probability stays finite after the weights have
    moved. The entropies are those of the whole distribution.
    """
    limit = min(limit or logits.shape[1], logits.shape[1])
    return _Score.apply(logits.bfloat16().contiguous(), labels.contiguous(), float(temperature), limit, truncation)


def scorer(truncation: Truncation | None) -> Callable[..., tuple[Tensor, Tensor]]:
    """Returns the scoring function for a truncation: `score` if it filters anything, and otherwise `strict.score`."""
    return functools.partial(score, truncation=truncation) if truncation and truncation.settings() else strict.score
