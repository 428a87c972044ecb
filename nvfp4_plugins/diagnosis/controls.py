"""Reruns the probed sequences in the learner, under controls that separate the possible causes of a gap."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..models.replay import flipped, recorded_routes
from ..samplers.frozen import Sample
from ..selfcheck.compare import distance
from .layers import Calls, compare_digests, compare_insides, digests, look_inside
from .learner import Learner, fed_tokens
from .observe import PROBE_ROWS, Observation, WatchedLayer

_NUDGES = 16


def run_controls(learner: Learner, seen: Observation, temperature: float) -> dict[str, Any]:
    """Returns the report's `layers` and `controls` entries.

    The learner runs with its own routes and with the sampler's, and a search finds the temperature that fits best.
    """
    probes = seen.probes
    own_logits, own = _forward(learner, probes)
    with recorded_routes(learner.model, {layer: watched.routes for layer, watched in seen.layers.items()}):
        fixed_logits, fixed = _forward(learner, probes)

    def mean_gap(logits: Sequence[Tensor], temperature: float) -> float:
        scores = torch.cat([learner.logprobs(x, probe, temperature) for x, probe in zip(logits, probes)])
        return (scores - torch.tensor([value for probe in probes for value in probe.logprobs])).abs().mean().item()

    gaps = {factor: mean_gap(fixed_logits, temperature * factor) for factor in torch.logspace(-1, 1, 93).tolist()}
    coarse = min(gaps, key=gaps.__getitem__)
    gaps = {
        f: mean_gap(fixed_logits, temperature * f) for f in (1.0, *(coarse * (1 + i / 400) for i in range(-20, 21)))
    }
    best = min(gaps, key=gaps.__getitem__)

    layers = tqdm(sorted(seen.layers.items()), "comparing", unit="layer", leave=False, disable=None)
    return {
        "layers": [_compare_layer(learner, index, watched, own[index], fixed[index]) for index, watched in layers],
        "controls": {
            "tokens": sum(len(probe.response) for probe in probes),
            "mean_gap_own_routes": mean_gap(own_logits, temperature),
            "mean_gap_fixed_routes": gaps[1.0],
            "fitted_temperature": temperature * best,
            "mean_gap_fitted_temperature": gaps[best],
            "context_swap": _context_swap(learner, probes),
        },
    }


def _forward(learner: Learner, probes: Sequence[Sample]) -> tuple[list[Tensor], dict[int, Calls]]:
    """The logits, and each expert layer's calls on the rows that the sampler kept."""
    lengths = [len(fed_tokens(probe)) for probe in probes]
    spans = [torch.arange(max(0, n - PROBE_ROWS), n) + row * max(lengths) for row, n in enumerate(lengths)]
    calls: dict[int, Calls] = {}

    def keep(layer: int, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] = Calls.of(*(tensor[torch.cat(spans)] for tensor in (*inputs, output)))

    with learner.watching(keep):
        return list(learner.logits(probes)), calls


def _compare_layer(learner: Learner, layer: int, watched: WatchedLayer, own: Calls, fixed: Calls) -> dict[str, Any]:
    theirs, packed = watched.calls, learner.packed(layer)
    on_equal = look_inside(packed, theirs) if learner.spec else None
    # Keep the sampler's expert ids in its order, so that the rows line up.
    drifted = dataclasses.replace(theirs, hidden=fixed.hidden)
    on_own = look_inside(packed, drifted) if learner.spec else None

    choice = learner.route(layer, theirs.hidden)
    flips = flipped(choice, theirs.index)
    # A choice that rounding-sized nudges of the input can change is a near tie, which engines may break either way.
    tied, generator = torch.zeros_like(flips), torch.Generator().manual_seed(0)
    for _ in range(_NUDGES if flips.any() else 0):
        nudged = theirs.hidden * (1 + torch.randn(theirs.hidden.shape, generator=generator) / 64)
        tied |= flipped(learner.route(layer, nudged.bfloat16()), choice)

    split = watched.holders and watched.holders[-1] > 0
    return {
        "layer": layer,
        "weights": compare_digests(digests(packed), watched.digests),
        "holders": watched.holders if split else None,
        "odd_rank": watched.odd_rank and watched.odd_rank._asdict(),
        "own_routes": {
            "input": distance(own.hidden, theirs.hidden),
            "route_flips": flipped(own.index, theirs.index).double().mean().item(),
            "output": distance(own.output, theirs.output),
        },
        "fixed_routes": {
            "input": distance(fixed.hidden, theirs.hidden),
            **compare_insides(on_own, watched.inside),
            "output": distance(fixed.output, theirs.output),
        },
        "equal_inputs": {
            "route_flips": flips.double().mean().item(),
            "clear_route_flips": (flips & ~tied).double().mean().item(),
            **compare_insides(on_equal, watched.inside),
            "output": distance(learner.run_experts(layer, theirs), theirs.output),
        },
        "context_swap": {
            "learner": on_equal and on_equal.context_effect,
            "sampler": watched.inside and watched.inside.context_effect,
        },
    }


def _context_swap(learner: Learner, probes: Sequence[Sample]) -> float:
    """Measures how much a sequence's first half changes in the learner when its later tokens and its batch change."""
    first, *others = (fed_tokens(probe) for probe in probes)
    half = (len(first) + 1) // 2
    swapped = [first[:half] + first[: half - 1 : -1], *(other[::-1] for other in others)]
    return distance(learner.hidden(swapped)[0, :half], learner.hidden([first, *others])[0, :half])
