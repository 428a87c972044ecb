"""The interface of a sampler with frozen weights, for `nvfp4 diagnose`. Each adapter's `frozen` module has one."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..errors import SettingError
from ..format import weight_from_parts, weight_parts
from ..operands import ExpertExtras
from ..ops.experts import PackedExperts
from ..spec import ExecutionSpec


class Sample(NamedTuple):
    """A prompt and the response that was sampled for it, as token ids."""

    prompt: list[int]
    response: list[int]
    logprobs: list[float]
    """The log-probability of each response token, after the temperature."""


class Recording(NamedTuple):
    """What one rank's expert layer did for one sequence, on the CPU."""

    hidden: Tensor
    """The input of the last tokens, [rows, hidden size]."""
    ids: Tensor
    """The expert ids of all tokens, [tokens, top-k], and below their weights."""
    weights: Tensor
    output: Tensor
    """The output of the last tokens, [rows, hidden size]."""
    partial: bool
    """Whether the output is only this rank's term of a sum, which the engine then all-reduces."""


class Recorder:
    """Records the first `tokens` tokens that reach each expert layer. Of activations it keeps the last `rows`."""

    def __init__(self, tokens: int, rows: int) -> None:
        self._tokens, self._rows = tokens, rows
        self._routes: dict[int, list[list[Tensor]]] = defaultdict(list)
        self._recent: dict[int, list[Tensor]] = {}
        self._partial: dict[int, bool] = {}

    def add(
        self, layer: int, hidden: Tensor, index: Tensor, weights: Tensor, output: Tensor, partial: bool = False
    ) -> None:
        """Copies one call of a layer. Tokens beyond the limit are dropped, as an engine may run a step ahead."""
        room = self._tokens - sum(len(ids) for ids, _ in self._routes[layer])
        if room <= 0:
            return
        self._routes[layer].append([x[:room].detach().to("cpu", copy=True) for x in (index, weights)])
        recent = [x[:room][-self._rows :].detach().to("cpu", copy=True) for x in (hidden, output)]
        if layer in self._recent:
            recent = [torch.cat(pair)[-self._rows :] for pair in zip(self._recent[layer], recent)]
        self._recent[layer], self._partial[layer] = recent, partial

    def recordings(self) -> dict[int, Recording]:
        """Returns what has been recorded, by layer index."""
        result = {}
        for layer, (hidden, output) in self._recent.items():
            index, weights = map(torch.cat, zip(*self._routes[layer]))
            result[layer] = Recording(hidden, index, weights, output, self._partial[layer])
        return result


class FrozenSampler(Protocol):
    """An engine that samples from a checkpoint, and exposes its expert layers for inspection."""

    spec: ExecutionSpec | None
    """The spec with its alignment resolved, or None if the engine runs its own BF16 model."""
    ranks: int
    """The number of tensor-parallel or expert-parallel ranks."""

    def generate(self, prompts: list[list[int]], tokens: int, temperature: float) -> list[Sample]:
        """Samples exactly `tokens` tokens for each prompt, on the engine's decode path."""

    def experts(self, layer: int) -> list[PackedExperts] | None:
        """Returns each rank's range of a layer's experts, or None if their layout is unknown.

        Stock BF16 runs other kernels on them.
        """

    def start_recording(self, tokens: int, rows: int) -> None:
        """Gives each rank a `Recorder`, which every token of the next single prompt reaches once and in order."""

    def stop_recording(self) -> list[dict[int, Recording]]:
        """Returns each rank's recordings."""


def joined(shares: list[PackedExperts], device: torch.device) -> PackedExperts:
    """Concatenates ranges of experts on `device`, as plain tensors: an engine's parameters cannot be pickled."""

    def join(parts: Iterable[Tensor]) -> Tensor:
        first, *others = (part.data.to(device) for part in parts)
        return torch.cat([first, *others]) if others else first

    gate_up, down = (
        weight_from_parts([join(parts) for parts in zip(*(weight_parts(getattr(share, name)) for share in shares))])
        for name in ("gate_up_proj", "down_proj")
    )
    extras = zip(*(share.extras for share in shares))
    whole = ExpertExtras._make(join(parts) if isinstance(parts[0], Tensor) else parts[0] for parts in extras)
    return PackedExperts(gate_up, down, shares[0].spec, whole)


def refuse_other_splits(arguments: Mapping[str, Any], *names: str) -> None:
    """Raises SettingError if one of the named sizes is above 1, since some rank would then miss tokens or layers."""
    for name in names:
        if arguments.get(name, 1) != 1:
            raise SettingError(f"a diagnosis can split its sampler by tensor and expert parallelism only: drop {name}")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Context manager: sets an attribute of an object, and then restores it, or deletes it if it was the class's."""
    own, before = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before) if own else delattr(owner, name)
