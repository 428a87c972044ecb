"""Combines and compares what the ranks of a split sampler recorded in one expert layer."""

from typing import NamedTuple

import torch

from ..models.replay import flipped
from ..samplers.frozen import Recording
from ..selfcheck.compare import distance
from .layers import Calls


class OddRank(NamedTuple):
    """A rank that differs from the first in something that all ranks must share."""

    rank: int
    boundary: str
    size: float
    """The share of tokens with other experts, or else the relative L2 distance."""


def whole_call(by_rank: list[Recording]) -> Calls:
    """Returns the last tokens' call as a sampler of one rank would have recorded it."""
    first = by_rank[0]
    output, rows = first.output, len(first.output)
    if first.partial and len(by_rank) > 1:
        output = torch.stack([own.output for own in by_rank]).float().sum(0).to(output.dtype)
    return Calls(first.hidden, first.index[-rows:], first.weights[-rows:], output)


def odd_rank(by_rank: list[Recording]) -> OddRank | None:
    """Finds the first step, and in it the first rank, at which the ranks' copies of the same values differ."""
    steps = {
        "expert inputs": lambda own, first: _apart(own.hidden, first.hidden),
        "routes": lambda own, first: (
            flipped(own.index, first.index).double().mean().item() or _apart(own.weights, first.weights)
        ),
        "expert outputs": lambda own, first: 0.0 if first.partial else _apart(own.output, first.output),
    }
    for boundary, compare in steps.items():
        for rank, own in enumerate(by_rank[1:], 1):
            if size := compare(own, by_rank[0]):
                return OddRank(rank, boundary, size)
    return None


def _apart(own: torch.Tensor, first: torch.Tensor) -> float:
    """Returns the relative distance. A NaN that both ranks have is no difference between them."""
    both = own.isnan() & first.isnan()
    return distance(own.masked_fill(both, 0), first.masked_fill(both, 0))
