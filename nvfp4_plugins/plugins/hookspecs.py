"""The hooks, and the values that they take. An implementation may leave out arguments that it does not need."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import pluggy

from ..truncation import Truncation
from .launch import Launch

if TYPE_CHECKING:
    import torch

    from ..spec import ExecutionSpec
    from ..sync.sender import Share

PROJECT = "nvfp4_plugins"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

UNKNOWN_AGE = -1


class Correction(NamedTuple):
    """Truncated importance sampling."""

    level: Literal["token", "sequence"]
    threshold: float


@dataclasses.dataclass(frozen=True)
class Rollout:
    """What the learner has scored itself, before updating on it. Tensors are [sequences, response length]."""

    step: int
    learner_logprobs: torch.Tensor
    sampler_logprobs: torch.Tensor
    mask: torch.Tensor
    """True for the tokens that the sampler chose."""
    clip_range: tuple[float, float]
    share: float = 1.0
    """Of the step's trajectories. Below 1, each had this chance to be among the sequences."""
    custom_loop: bool = False
    """Whether the host has seen a multi-turn or custom agent loop at work."""
    cause: str = ""
    """What the host has seen that would explain a gap."""
    ages: torch.Tensor | None = None
    """For each token, the syncs since the weights that computed it and its context, or UNKNOWN_AGE. None means 0."""

    @property
    def current(self) -> torch.Tensor:
        """True for the tokens that the sampler chose with the learner's weights."""
        return self.mask if self.ages is None else self.mask & (self.ages == 0)


@dataclasses.dataclass(frozen=True)
class Step:
    """A finished step, with the sync that ended it."""

    sync_bytes: int
    sync_seconds: float
    export_statistics: Mapping[str, float]
    clipped_shares: Sequence[float]
    """The share of tokens that PPO clipped, for each update on the rollout."""
    ratio_passes: float = 0.0
    """The forward passes that `ratio_pass` added, per sequence that an update trained on."""
    ratio_pass_seconds: float = 0.0


Experts = Callable[..., "torch.Tensor"]
"""Computes a decoder layer's routed experts. It takes the layer's index, and then the tensors of `ops.experts`."""


class OnLinears(NamedTuple):
    """Experts of which some layers multiply in Megatron's own grouped linears."""

    layers: Mapping[int, Callable[..., torch.Tensor]]
    """Each takes FC1, FC2, the rows and each expert's number of rows. It leaves out the router weight."""
    others: Experts


class Strict(NamedTuple):
    """Experts around which the strict decoder runs, in place of Megatron's forward pass."""

    experts: Experts
    spec: ExecutionSpec


class Exporter(Protocol):
    statistics: dict[str, float]

    def __call__(
        self, state: Mapping[str, torch.Tensor | Share], device: torch.device, max_bytes: int, version: int
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The stream for the host's transport, from a state dict that may be sharded."""


@hookspec
def options() -> Sequence[str]:  # type: ignore[empty-body]
    """The keys that `--NAME KEY=VALUE` accepts."""


@hookspec
def configure(launch: Launch, options: Mapping[str, str]) -> Any:
    """Runs once, in the driver. Raises `SettingError` to refuse the launch.

    What it returns must be JSON. The plugin's other hooks get it as `settings`, in every process.
    """


@hookspec
def sampler_arguments(settings: Any) -> Mapping[str, Any] | None:
    """Arguments for the engine. SGLang gets `hf_overrides`, `tensor_parallel_size` and `enforce_eager` translated."""


@hookspec
def correction(settings: Any) -> Correction | None:
    """The host's own correction to switch on, unless the user chose one."""


@hookspec
def truncation(settings: Any) -> Truncation | None:
    """What the host then asks of the sampler, and what a strict learner rebuilds. One plugin at most may."""


@hookspec
def prepare_learner(model: torch.nn.Module, role: Literal["actor", "reference"], settings: Any) -> None:
    """Changes a transformers model in place, before it is sharded. Critics and reward models are never passed."""


@hookspec
def replace_experts(
    config: Any, role: Literal["actor", "reference"], settings: Any
) -> Experts | OnLinears | Strict | None:
    """Takes the place of `prepare_learner` under Megatron. Checkpoints keep changes to the transformers config."""


@hookspec
def ratio_pass(settings: Any) -> Callable[[torch.nn.Module], AbstractContextManager[None]] | None:
    """PPO then takes its ratio from further passes of the actor, run inside this context. One plugin at most may.

    Under Megatron, the module is a list of the rank's pipeline chunks.
    """


@hookspec
def export_weights(model: torch.nn.Module, settings: Any) -> Exporter | None:
    """Takes over the actor's side of the weight sync. Runs once, after `prepare_learner`. One plugin at most may.

    Under Megatron, `model` is the transformers model on the meta device.
    """


@hookspec
def rollout_metrics(rollout: Rollout, settings: Any) -> Mapping[str, float] | None:
    """Metrics for the host's logger. A `GapError` stops the run."""


@hookspec
def stops_on_any_gap(settings: Any) -> bool | None:
    """True if `rollout_metrics` raises on any current token's gap. A host may then compare only a random share."""


@hookspec
def needs_every_token(settings: Any) -> bool | None:
    """True if a host must compare every token at every step, although `stops_on_any_gap` holds."""


@hookspec
def wants_probe(settings: Any) -> bool | None:
    """True if a step with no token of the learner's weights must give `rollout_metrics` a few that have them."""


@hookspec
def step_metrics(step: Step, settings: Any) -> Mapping[str, float] | None:
    """Metrics for the host's logger."""
