"""Runs a sampler and records what the comparison needs, so that its memory is free before the learner loads."""

import dataclasses
import io
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..errors import SettingError
from ..format import experts_and_rows
from ..models.loading import default_device
from ..samplers.frozen import FrozenSampler, Recording, Sample, joined
from ..spec import ExecutionSpec
from .layers import Calls, Digests, Inside, digests, look_inside
from .split import OddRank, odd_rank, whole_call

PROBES = 4
"""The number of probes: sequences that are sampled alone and recorded layer by layer."""
PROBE_ROWS = 32
"""The number of tokens at the end of each probe whose activations are kept."""
_BATCH = 256

Routes = tuple[Tensor, Tensor]
"""The expert ids and weights of all of a sequence's tokens."""


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The settings of one sampling run."""

    engine: str
    model: str
    spec: ExecutionSpec | None
    arguments: Mapping[str, Any]
    prompts: list[list[int]]
    tokens: int
    temperature: float
    seed: int
    probes: int = PROBES
    prepare: Callable[[FrozenSampler], None] | None = None


@dataclasses.dataclass
class WatchedLayer:
    """What the sampler recorded in one expert layer."""

    calls: Calls
    """The layer's inputs and output for the last tokens of each probe."""
    routes: list[Routes]
    """The routes of each probe."""
    odd_rank: OddRank | None
    inside: Inside | None = None
    digests: Digests | None = None
    holders: list[int] | None = None
    """The rank that holds each expert."""


@dataclasses.dataclass
class Observation:
    """The results of a sampling run. `spec` is the one that the sampler ran, and `layers` is keyed by layer index."""

    spec: ExecutionSpec | None
    ranks: int
    samples: list[Sample]
    probes: list[Sample]
    layers: dict[int, WatchedLayer]


def observe(sampling: Sampling) -> Observation:
    """Samples the prompts and the probes. vLLM and SGLang run in a child process; their refusals raise SettingError."""
    if sampling.engine == "transformers":
        return _observe(sampling)
    # An engine does not give all of its memory back while its process lives.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return torch.load(io.BytesIO(process.submit(_observe_as_bytes, sampling).result()), weights_only=False)
        except BrokenProcessPool:
            raise SettingError(f"{sampling.engine} ended its process: its log above says why") from None


def _observe_as_bytes(sampling: Sampling) -> bytes:
    """Serializes the result, because tensors would be sent as shared memory that disappears with this process."""
    try:
        torch.save(_observe(sampling), buffer := io.BytesIO())
        return buffer.getvalue()
    except (ValueError, TypeError, OSError, AssertionError) as error:
        # Engines reject arguments and files with these errors. Their own subclasses may not survive pickling.
        raise SettingError(f"{sampling.engine}: {' '.join(str(error).split()) or repr(error)}") from None


def _observe(sampling: Sampling) -> Observation:
    prompts, tokens, temperature = sampling.prompts, sampling.tokens, sampling.temperature
    adapter = import_module(f"..samplers.{sampling.engine}.frozen", __package__)
    longest = max(map(len, prompts)) + tokens
    sampler: FrozenSampler = adapter.Sampler(sampling.model, sampling.spec, longest, sampling.seed, sampling.arguments)
    if sampling.prepare is not None:
        sampling.prepare(sampler)

    samples: list[Sample] = []
    probes: list[Sample] = []
    recorded: dict[int, list[list[Recording]]] = defaultdict(list)
    probed = prompts[: sampling.probes]
    with tqdm(
        total=len(prompts) + len(probed), desc="sampling", unit="sequence", leave=False, disable=None
    ) as progress:
        for first in range(0, len(prompts), _BATCH):
            samples += sampler.generate(prompts[first : first + _BATCH], tokens, temperature)
            progress.update(len(samples) - first)
        for prompt in probed:
            sample, by_rank = _probe(sampler, prompt, min(tokens, PROBE_ROWS // 2), temperature)
            probes.append(sample)
            for layer in by_rank[0]:
                recorded[layer].append([own[layer] for own in by_rank])
            progress.update()

    layers = {layer: _watched(sampler, layer, recordings) for layer, recordings in recorded.items()}
    return Observation(sampler.spec, sampler.ranks, samples, probes, layers)


def _probe(
    sampler: FrozenSampler, prompt: list[int], tokens: int, temperature: float
) -> tuple[Sample, list[dict[int, Recording]]]:
    # The last sampled token is never fed back, though an engine that runs ahead may do so.
    fed = len(prompt) + tokens - 1
    sampler.start_recording(fed, PROBE_ROWS)
    (sample,) = sampler.generate([prompt], tokens, temperature)
    by_rank = sampler.stop_recording()
    if seen := {len(recording.ids) for own in by_rank for recording in own.values()} - {fed}:
        raise SettingError(f"the sampler's experts saw {min(seen)} of {fed} tokens: switch its prefix cache off")
    return sample, by_rank


def _watched(sampler: FrozenSampler, layer: int, recordings: list[list[Recording]]) -> WatchedLayer:
    """Puts one layer together from its recordings, which are by probe and then by rank, and the ranks' weights."""
    calls = Calls.joined([whole_call(by_rank) for by_rank in recordings])
    routes = [(first.ids.long(), first.weights) for first, *_ in recordings]
    watched = WatchedLayer(calls, routes, odd_rank(recordings))
    if shares := sampler.experts(layer):
        packed = joined(shares, default_device()) if len(shares) > 1 else shares[0]
        watched.inside, watched.digests = look_inside(packed, calls) if sampler.spec else None, digests(packed)
        watched.holders = [rank for rank, own in enumerate(shares) for _ in range(experts_and_rows(own.down_proj)[0])]
    return watched
