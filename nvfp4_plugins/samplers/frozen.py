"""What a diagnosis needs of a sampler with frozen weights. Each adapter has one, in its `frozen` module."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from ..ops.experts import PackedExperts
from ..spec import ExecutionSpec

Watcher = Callable[[int, Tensor, Tensor, Tensor, Tensor], None]
"""Gets each call of an expert layer: (layer, hidden, top_k_index, top_k_weights, output)."""


class Sample(NamedTuple):
    prompt: list[int]
    response: list[int]
    logprobs: list[float]
    """Of the response's tokens, after the temperature."""


class FrozenSampler(Protocol):
    spec: ExecutionSpec | None
    """With its alignment resolved. None for the engine's own BF16."""

    def generate(self, prompts: list[list[int]], tokens: int, temperature: float) -> list[Sample]:
        """Samples exactly `tokens` tokens for each prompt, on the engine's decode path."""

    def experts(self, layer: int) -> PackedExperts | None:
        """The weights that it holds, if their layout is known. Under its own BF16 the engine runs other kernels."""

    def watching(self, watcher: Watcher) -> AbstractContextManager[None]:
        """While this lasts, every token of a lone prompt passes the watcher, once and in order."""
