"""Describes a launch independently of its framework, for the `configure` hook."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..truncation import Truncation

Kind = Literal[
    "lora",
    "not_bf16",
    "other_quantization",
    "other_expert_kernels",
    "other_experts",
    "split_experts",
    "other_learner",
    "other_sampler",
    "other_model",
    "other_reference",
    "no_logprobs",
    "hidden_method",
    "other_transport",
    "sampler_parallel",
    "data_parallel",
    "speculative_decoding",
    "exact_speculation",
    "mtp",
    "mtp_from_another_checkpoint",
    "blocks_strict",
    "blocks_strict_reference",
    "blocks_delta_net",
    "8bit_cache",
    "blocks_8bit_cache",
    "modified_distribution",
    "truncation",
    "stale_rollouts",
    "custom_loop",
]


class Feature(NamedTuple):
    """A feature that a launch switches on.

    `kind` is shared by all frameworks. `setting` and `remedy` use the framework's own names, for messages.
    """

    kind: Kind
    setting: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.setting} ({self.remedy})"


_UNTRUNCATED = Truncation()


@dataclasses.dataclass(frozen=True)
class Launch:
    """A job as its driver sees it, before any model loads."""

    model_config: Any
    """The policy's transformers config."""
    features: Sequence[Feature] = ()
    trust_remote_code: bool = False
    sampler_memory: int | None = None
    """The bytes that the sampler may use on one GPU, or None if the driver sees no GPU."""
    sampler_ranks: int = 1
    sampler_ranks_chosen: bool = True
    """False if `sampler_ranks` is only the framework's default, and not the user's choice."""
    sampler_data_ranks: int = 1
    """The groups of `sampler_ranks` that share one sampler's experts, under data-parallel attention."""
    resumed_config: Path | None = None
    """`config.json` of the checkpoint that the job resumes from."""
    updates_per_rollout: int = 1
    """The most optimizer steps that one rollout's tokens take part in."""
    learner: Literal["transformers", "megatron"] = "transformers"
    environment: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The driver's environment variables, and those that the job gives its workers."""
    has_ratio_pass: bool = False
    """Whether the framework, as configured, supports the `ratio_pass` hook."""
    request_tokens: int = 0
    """The length of the longest request that the sampler's KV cache must hold."""
    sampler_cache_memory: int | None = None
    """The bytes of KV cache on one GPU, if the user has fixed them."""
    truncation: Truncation = _UNTRUNCATED
    """The truncation of the training requests. Features of the kind `truncation` name the settings behind it."""
    sampler: str = "vllm"
    """The inference engine, `vllm` or `sglang`."""

    def having(self, kind: Kind) -> list[Feature]:
        """Returns the launch's features of one kind."""
        return [feature for feature in self.features if feature.kind == kind]
