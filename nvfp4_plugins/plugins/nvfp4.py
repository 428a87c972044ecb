"""The `nvfp4` plugin."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import record
from ..errors import SettingError
from ..models.convert import bf16_activations, convert
from ..models.layout import layer_count
from ..models.loading import default_device
from ..ops.experts import experts
from ..spec import OPTIONS, ExecutionSpec
from ..sync.sender import Sender
from ..vendors import transformer_engine
from .gap import GapHistory, find_fault, gap_metrics
from .hookspecs import Correction, Experts, OnLinears, Rollout, Step, hookimpl
from .launch import Launch, refuse
from .policy import choose_policy, say

_CHOICES = {"reference": ("actor", "bf16"), "on_gap": ("stop", "warn"), "ratio": ("own", "smooth")}
"""Options beside the spec's. The first choice is the default."""


def _spec(settings: Mapping[str, Any]) -> ExecutionSpec:
    return ExecutionSpec.from_dict(settings["spec"])


def _learner_spec(role: str, settings: Mapping[str, Any]) -> ExecutionSpec | None:
    """Announces the spec that this worker runs, if any."""
    if role == "reference" and settings["reference"] == "bf16":
        return None
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    say(f"{role} rank {rank} runs spec {_spec(settings).fingerprint}")
    return _spec(settings)


class Nvfp4:
    def __init__(self) -> None:
        self._history = GapHistory()

    @hookimpl
    def options(self) -> Sequence[str]:
        return (*OPTIONS, *_CHOICES, "allow_spec_change")

    @hookimpl
    def configure(self, launch: Launch, options: Mapping[str, str]) -> dict[str, Any]:
        settings: dict[str, Any] = {key: options.get(key, choices[0]) for key, choices in _CHOICES.items()}
        for key, value in settings.items():
            if value not in _CHOICES[key]:
                raise SettingError(f"{key}={value!r} is not one of {', '.join(_CHOICES[key])}")
        refuse(launch.features)
        if settings["ratio"] == "smooth" and not launch.has_ratio_pass:
            raise SettingError("ratio=smooth needs verl's synchronous trainer with FSDP and no bypass_mode: drop it")

        spec, facts = choose_policy(launch, options)
        settings |= facts
        for line in _cautions(launch, spec, settings["ratio"]):
            say(line)
        fresh = not launch.having("stale_rollouts")
        exact = spec.alignment == "strict" and fresh and not launch.having("modified_distribution")
        return {**settings, "spec": spec.to_dict(), "exact": exact, "fresh": fresh}

    @hookimpl
    def sampler_arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        spec = _spec(settings)
        return {
            "quantization": record.METHOD,
            "hf_overrides": {record.KEY: record.make_record(spec)},
            **({"tensor_parallel_size": 1} if settings["one_card"] else {}),
            **({"enforce_eager": True} if spec.reference_only else {}),
        }

    @hookimpl
    def correction(self) -> Correction:
        # Under strict every weight is 1, until a setting or a fault opens a gap.
        return Correction("token", 2.0)

    @hookimpl
    def prepare_learner(self, model: nn.Module, role: str, settings: Mapping[str, Any]) -> None:
        if spec := _learner_spec(role, settings):
            convert(model, spec)

    @hookimpl
    def replace_experts(self, config: Any, role: str, settings: Mapping[str, Any]) -> Experts | OnLinears | None:
        if not (spec := _learner_spec(role, settings)):
            return None
        setattr(config, record.KEY, record.make_record(spec))
        count = layer_count(config)
        specs = [spec.for_layer(index, count) for index in range(count)]
        layers = [functools.partial(experts, spec=layer) for layer in specs]

        def ours(layer: int, *tensors: torch.Tensor) -> torch.Tensor:
            return layers[layer](*tensors)

        if spec.alignment != "quantizer":
            return ours
        for hidden, inner in settings["widths"]:
            transformer_engine.start(spec, hidden, inner, default_device())
        theirs = functools.partial(transformer_engine.expert_rows, spec=spec)
        return OnLinears({index: theirs for index in range(count) if specs[index].quantized}, ours)

    @hookimpl
    def ratio_pass(self, settings: Mapping[str, Any]) -> Any:
        return bf16_activations if settings["ratio"] == "smooth" else None

    @hookimpl
    def export_weights(self, model: nn.Module, settings: Mapping[str, Any]) -> Sender:
        return Sender(model, _spec(settings))

    @hookimpl
    def rollout_metrics(self, rollout: Rollout, settings: Mapping[str, Any]) -> dict[str, float]:
        metrics = gap_metrics(rollout)
        if settings["exact"] and (fault := find_fault(rollout)):
            if settings["on_gap"] == "stop":
                raise fault
            say(str(fault))
        telling = settings["fresh"] and metrics["compared_tokens"]
        if telling and (jump := self._history.report(rollout.step, metrics["logprob_gap_mean"])):
            say(jump)
        return {f"nvfp4/{name}": value for name, value in metrics.items()}

    @hookimpl
    def stops_on_any_gap(self, settings: Mapping[str, Any]) -> bool:
        return settings["exact"] and settings["on_gap"] == "stop"

    @hookimpl
    def step_metrics(self, step: Step) -> dict[str, float]:
        metrics = {"sync_bytes": step.sync_bytes, "sync_seconds": step.sync_seconds}
        metrics |= {f"sync_{name}": value for name, value in step.export_statistics.items()}
        if step.clipped_shares:
            metrics["clipped_first_update"] = step.clipped_shares[0]
        if later := step.clipped_shares[1:]:
            metrics["clipped_later_updates"] = sum(later) / len(later)
        return {f"nvfp4/{name}": value for name, value in metrics.items()}


def _cautions(launch: Launch, spec: ExecutionSpec, ratio: str) -> list[str]:
    lines = [
        f"{feature} can make the sampler's distribution differ from the learner's, which biases the importance ratio. "
        "A gap is then no fault, and the correction absorbs it"
        for feature in launch.having("modified_distribution")
    ]
    lines += [
        f"{feature.setting} trains on rollouts of older weights, so the gap includes their age and is no fault"
        for feature in launch.having("stale_rollouts")
    ]
    if launch.updates_per_rollout > 1 and spec.activation_scale != "none" and ratio == "own":
        lines.append(
            f"{launch.updates_per_rollout} updates per rollout: each one draws the 4-bit rounding afresh, so the later "
            "ones clip more tokens than in BF16, whatever the gap. Watch nvfp4/clipped_later_updates"
            + (". --nvfp4 ratio=smooth prevents it" if launch.has_ratio_pass else "")
        )
    if spec.reference_only:
        lines.append(f"{', '.join(spec.reference_only)} has no kernels and runs the slow PyTorch reference")
    return lines
