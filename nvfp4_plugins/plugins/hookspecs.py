"""The hooks, and the values that they take. An implementation may leave out arguments that it does not need."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    """A truncated importance sampling correction, whose weights are capped at `threshold`."""

    level: Literal["token", "sequence"]
    threshold: float


@dataclasses.dataclass(frozen=True)
class Rollout:
    """A rollout that the learner has scored with its pre-update weights. Tensors are [sequences, response length]."""

    step: int
    learner_logprobs: torch.Tensor
    sampler_logprobs: torch.Tensor
    mask: torch.Tensor
    """True for the tokens that the sampler chose."""
    clip_range: tuple[float, float]
    share: float = 1.0
    """The fraction of the step's trajectories that are included. Below 1, they are a uniform random sample."""
    custom_loop: bool = False
    """Whether the adapter has seen a multi-turn or custom agent loop in this run."""
    cause: str = ""
    """Anything that the adapter has seen that would explain a gap, in words."""
    ages: torch.Tensor | None = None
    """How many syncs old the weights are that computed each token and its context, or UNKNOWN_AGE. None means all 0."""

    @property
    def current(self) -> torch.Tensor:
        """A boolean mask of the tokens that the sampler chose with the learner's current weights."""
        return self.mask if self.ages is None else self.mask & (self.ages == 0)


@dataclasses.dataclass(frozen=True)
class Step:
    """Measurements of a finished training step and of the weight sync that ended it."""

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
    """Routed experts of which some layers run their matmuls in Megatron's own grouped linears."""

    layers: Mapping[int, Callable[..., torch.Tensor]]
    """A function for each such layer, by index.

    It takes FC1, FC2, the input rows and each expert's row count, and does not apply the router weight.
    """
    others: Experts


class Strict(NamedTuple):
    """Asks Megatron to run the strict decoder in place of its own forward pass, with these routed experts."""

    experts: Experts
    """It also takes the keyword `weighted` of `ops.experts`."""
    spec: ExecutionSpec


class Destination(NamedTuple):
    """The one rank of an expert-parallel sampler that gets a learner rank's stream."""

    rank: int
    ranks: int


class Exporter(Protocol):
    """The learner's side of a weight sync. `statistics` describes the last export, for the metrics."""

    statistics: dict[str, float]

    def __call__(
        self, state: Mapping[str, torch.Tensor | Share], device: torch.device, max_bytes: int, version: int
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the named tensors for the framework's transport, from a state dict that may be sharded.

        `max_bytes` is the transport's bucket size, and `version` counts the exports from 1.
        """


class Receiver(Protocol):
    """A sampler rank's side of a weight sync. It gets all that the same plugin's `Exporter` yields on one rank."""

    def restart(self) -> None:
        """Discards a sync that was cut short. verl calls this before each sync."""

    def receive(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Loads the next tensors. They are views of a buffer that is reused, so copy what must outlast the call.

        Keep an error until `finish`, as the learner would otherwise wait forever for this bucket's reply.
        """

    def finish(self) -> None:
        """Ends the sync. Raises `SyncError` if it was bad or incomplete."""

    def require(self, version: int) -> None:
        """Raises `SyncError` unless the sampler holds the export with this `version`."""


class SequenceShards(NamedTuple):
    """The ranks that share a packed batch under Ulysses sequence parallelism. Each function is a collective."""

    rank: int
    size: int
    all_gather: Callable[[torch.Tensor], torch.Tensor]
    """Joins the ranks' tensors [tokens / size] into one, [tokens]."""
    to_heads: Callable[[torch.Tensor], torch.Tensor]
    """A differentiable all-to-all from [tokens / size, heads, width] to [tokens, heads / size, width]."""
    to_tokens: Callable[[torch.Tensor], torch.Tensor]
    """The inverse of `to_heads`."""


@dataclasses.dataclass(frozen=True)
class Batch:
    """A micro-batch for a `Scorer`. Tensors are [sequences, length], or [1, tokens] if the sequences are packed."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor | None
    """None if the sequences are packed. Each then starts where `position_ids` returns to 0."""
    position_ids: torch.Tensor
    labels: torch.Tensor
    """The id to score at each position."""
    temperature: float
    limit: int | None = None
    """The sampler draws no id from this one on."""
    banned: Sequence[int] = ()
    """Further ids that the sampler never draws."""
    recompute: bool = False
    """Whether the user has asked not to keep the logits for the backward pass."""
    shards: SequenceShards | None = None
    """The ranks that hold the other tokens, if these tensors are only a slice of a packed batch."""
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The framework's other keyword arguments for the model, such as images."""


class Scorer(Protocol):
    """Computes the learner's log-probabilities and entropies in place of the framework, with gradients.

    The plugin then also answers for attention. The framework may load the model without flash-attn and pack its
    sequences, so the model must keep those apart by their `position_ids`.
    """

    def score_batch(self, model: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs the model's parts, and returns both in the shape of the labels. verl's FSDP engine calls this.

        It replaces `model.forward`, so it must not call `model` itself.
        """

    def score_logits(
        self, logits: torch.Tensor, labels: torch.Tensor, temperature: float, limit: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns both as [tokens], from logits [tokens, vocabulary]. OpenRLHF and Megatron call this."""


@hookspec
def process_setup() -> Sequence[str]:  # type: ignore[empty-body]
    """Returns functions, each as `module:name`, that the driver and every worker call before they read the model.

    They take no arguments, and must be safe to call again. They are named so that a worker need not load the plugin.
    """


@hookspec
def options() -> Sequence[str]:  # type: ignore[empty-body]
    """Returns the keys that `--NAME KEY=VALUE` accepts."""


@hookspec
def configure(launch: Launch, options: Mapping[str, str]) -> Any:
    """Runs once in the driver, before any model loads. Raise `SettingError` to refuse the launch.

    The result must be JSON-serializable. The plugin's other hooks get it as `settings`, in every process.
    """


@hookspec
def sampler_arguments(engine: Literal["vllm", "sglang"], settings: Any) -> Mapping[str, Any] | None:
    """Returns arguments for the inference engine.

    `hf_overrides`, `tensor_parallel_size` and `enforce_eager` are translated for SGLang.
    """


@hookspec
def correction(settings: Any) -> Correction | None:
    """Returns the framework's importance sampling correction to switch on, unless the user has chosen one.

    At most one plugin may return a value.
    """


@hookspec
def truncation(settings: Any) -> Truncation | None:
    """Returns the top-k, top-p and min-p settings that the sampler applies and a strict learner reproduces.

    At most one plugin may return a value.
    """


@hookspec
def prepare_learner(model: torch.nn.Module, role: Literal["actor", "reference"], settings: Any) -> None:
    """Changes a transformers model in place, before it is sharded. Critics and reward models are never passed."""


@hookspec
def replace_experts(
    config: Any, role: Literal["actor", "reference"], settings: Any
) -> Experts | OnLinears | Strict | None:
    """Replaces `prepare_learner` under Megatron, and returns what computes the routed experts.

    Changes to `config`, the transformers config, are saved with the checkpoints.
    """


@hookspec
def scorer(role: Literal["actor", "reference"], truncation: Truncation | None, settings: Any) -> Scorer | None:
    """Returns what scores this role's tokens in place of the framework's code. verl asks before it loads the model.

    At most one plugin may return a value. Under Megatron it must do so exactly if `replace_experts` returns `Strict`.
    """


@hookspec
def ratio_pass(settings: Any) -> Callable[[torch.nn.Module], AbstractContextManager[None]] | None:
    """Returns a function from the model to a context, in which extra forward passes compute PPO's ratio.

    At most one plugin may return a value. Under Megatron, the module is a list of the rank's pipeline chunks.
    """


@hookspec
def export_weights(model: torch.nn.Module, destination: Destination | None, settings: Any) -> Exporter | None:
    """Returns an exporter that takes over the actor's side of the weight sync. Runs once, after `prepare_learner`.

    At most one plugin may return a value. Under Megatron, `model` is the transformers model on the meta device.
    With a `destination`, which all ranks then have, the exporter may leave out what only other sampler ranks hold.
    """


@hookspec
def receive_weights(model: torch.nn.Module, settings: Any) -> Receiver | None:
    """Returns what loads the exporter's tensors into the engine's `model`. Runs once on each rank, before a sync.

    At most one plugin may return a value. Without one, the tensors go to the model's own `load_weights`.
    """


@hookspec
def rollout_metrics(rollout: Rollout, settings: Any) -> Mapping[str, float] | None:
    """Returns metrics of a scored rollout for the framework's logger. Raise `GapError` to stop the run."""


@hookspec
def stops_on_any_gap(settings: Any) -> bool | None:
    """Returns True if `rollout_metrics` raises on any current token's gap, so that checking a sample is enough."""


@hookspec
def needs_every_token(settings: Any) -> bool | None:
    """Returns True if every token must be compared at every step, even though `stops_on_any_gap` is True."""


@hookspec
def wants_probe(settings: Any) -> bool | None:
    """Returns True to have a few extra requests sampled and scored when a step has no token of the current weights."""


@hookspec
def step_metrics(step: Step, settings: Any) -> Mapping[str, float] | None:
    """Returns metrics of a finished step for the framework's logger."""
