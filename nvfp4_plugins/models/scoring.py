"""Scores labels from a strict model's last hidden states, whichever library holds the model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..decoder import forward
from ..decoder.blocks import Description
from ..ops import strict as ops

_SCORED_AT_ONCE = 4096
_BANNED = -(2.0**100)
"""A logit whose probability is exactly 0. With -inf, the entropy would be NaN."""


def score_hidden(
    description: Description,
    labels: Tensor,
    temperature: float,
    limit: int | None,
    hidden: Tensor,
    *head: Any,
    recompute: bool = False,
    banned: Sequence[int] = (),
    scorer: Callable[..., tuple[Tensor, Tensor]] = ops.score,
) -> tuple[Tensor, ...]:
    """Returns log-probabilities and entropies, shaped like `labels`, from `hidden` [batch, length, width].

    `head` is the LM head's weight and bias. The other arguments are those of `strict.score`.
    """

    def chunk(hidden: Tensor, ids: Tensor, *head: Any) -> tuple[Tensor, Tensor]:
        values = forward.divided(ops.linear(hidden, *head), description.logits_divisor)
        for column in banned:
            values.data[:, column] = _BANNED  # its gradient is 0 anyway, so autograd need not know
        return scorer(values, ids, temperature, limit)

    training = torch.is_grad_enabled()
    run = functools.partial(checkpoint, chunk, use_reentrant=False) if training and recompute else chunk
    size = labels.numel() if training and not recompute else _SCORED_AT_ONCE
    parts = [run(x, ids, *head) for x, ids in zip(hidden.flatten(0, 1).split(size), labels.flatten().split(size))]
    return tuple(torch.cat(part).view(labels.shape) for part in zip(*parts))
