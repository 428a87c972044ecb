"""Combines and compares what the ranks of a split sampler recorded in one expert layer."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..samplers.frozen import Recording
from ..selfcheck.compare import distance
from .layers import Calls

_STEPS = ("expert inputs", "routes", "expert outputs")


class OddRank(NamedTuple):
    """A rank that differs from the first in something that all ranks must share."""

    rank: int
    boundary: str
    token: int
    """The first token that differs, counted back from the last, which is -1."""
    distance: float
    """The relative L2 distance at that token. Routes are compared as one weight per expert."""


def whole_call(by_rank: list[Recording]) -> Calls:
    """Returns the last tokens' call as a sampler of one rank would have recorded it."""
    first = by_rank[0]
    output, rows = first.output, len(first.output)
    if first.partial and len(by_rank) > 1:
        output = torch.stack([own.output for own in by_rank]).float().sum(0).to(output.dtype)
    return Calls(first.hidden, first.ids[-rows:], first.weights[-rows:], output)


def odd_rank(by_probe: list[list[Recording]]) -> OddRank | None:
    """Finds the earliest token, and for it the earliest step, at which the ranks' copies of the same values differ."""
    found = [odd for first, *others in by_probe for odd in _differences(first, others)]
    return min(found, key=lambda odd: (odd.token, _STEPS.index(odd.boundary)), default=None)


def _differences(first: Recording, others: list[Recording]) -> Iterator[OddRank]:
    for rank, own in enumerate(others, 1):
        experts = int(max(first.ids.max(), own.ids.max())) + 1
        for boundary, ours, theirs in zip(_STEPS, _shared(own, experts), _shared(first, experts)):
            # A NaN that both ranks have is no difference between them.
            if rows := ((ours != theirs) & ~(ours.isnan() & theirs.isnan())).any(1).nonzero()[:1, 0].tolist():
                yield OddRank(rank, boundary, rows[0] - len(ours), distance(ours[rows], theirs[rows]))


def _shared(own: Recording, experts: int) -> list[Tensor]:
    """Returns the values of `_STEPS` for the last tokens, without an output that is only this rank's term."""
    index, weights = (x[-len(own.hidden) :] for x in (own.ids, own.weights))
    routes = weights.new_zeros(len(index), experts).scatter_(1, index.long().clamp(min=0), weights)
    return [own.hidden, routes] if own.partial else [own.hidden, routes, own.output]
