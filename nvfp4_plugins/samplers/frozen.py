"""The interface of a sampler with frozen weights, for `nvfp4 diagnose`. Each adapter's `frozen` module has one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from ..ops.experts import PackedExperts
from ..spec import ExecutionSpec

Watcher = Callable[[int, Tensor, Tensor, Tensor, Tensor], None]
"""Gets each call of an expert layer: (layer, hidden, top_k_index, top_k_weights, output)."""


class Sample(NamedTuple):
    """A prompt and the response that was sampled for it, as token ids."""

    prompt: list[int]
    response: list[int]
    logprobs: list[float]
    """The log-probability of each response token, after the temperature."""


class FrozenSampler(Protocol):
    """An engine that samples from a checkpoint, and exposes its expert layers for inspection."""

    spec: ExecutionSpec | None
    """The spec with its alignment resolved, or None if the engine runs its own BF16 model."""

    def generate(self, prompts: list[list[int]], tokens: int, temperature: float) -> list[Sample]:
        """Samples exactly `tokens` tokens for each prompt, on the engine's decode path."""

    def experts(self, layer: int) -> PackedExperts | None:
        """Returns a layer's expert weights, or None if their layout is unknown.

        Stock BF16 runs other kernels on them.
        """

    def watching(self, watcher: Watcher) -> AbstractContextManager[None]:
        """Returns a context in which every token of a single prompt reaches the watcher, once and in order."""
