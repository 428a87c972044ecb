"""The `nvfp4` plugin."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import log, record, versions
from ..errors import SettingError, SyncError
from ..models.convert import convert
from ..models.layout import layer_count
from ..models.loading import default_device
from ..models.remote_code import prefer_transformers
from ..ops.experts import experts
from ..spec import OPTIONS, ExecutionSpec
from ..sync.sender import Sender
from ..truncation import Truncation
from ..vendors import transformer_engine
from .gap import GapHistory, find_fault, gap_metrics, likely_cause, staleness_metrics
from .hookspecs import Correction, Destination, Experts, OnLinears, Receiver, Rollout, Step, Strict, hookimpl
from .launch import Feature, Launch
from .policy import choose_policy
from .ratio import Smoothing, choose_ratio, unquantized_rows
from .refusals import refuse
from .scoring import StrictScorer
from .truncation import TRUNCATION_OPTIONS, choose_truncation

_CHOICES = {"reference": ("actor", "bf16"), "on_gap": ("stop", "warn"), "ratio": ("auto", "own", "smooth")}
"""The options that are not part of the spec, with their choices. The first choice is the default."""


def _spec(settings: Mapping[str, Any]) -> ExecutionSpec:
    return ExecutionSpec.from_dict(settings["spec"])


def _is_converted(role: str, settings: Mapping[str, Any]) -> bool:
    return role == "actor" or settings["reference"] != "bf16"


def _learner_spec(role: str, settings: Mapping[str, Any]) -> ExecutionSpec | None:
    """Returns and announces the spec that this worker runs. Returns None for a reference model that stays BF16."""
    if not _is_converted(role, settings):
        return None
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    log.say(f"{role} rank {rank} runs spec {_spec(settings).fingerprint}")
    return _spec(settings)


class Nvfp4:
    """Trains and samples with NVFP4 experts, and checks the gap. `hookspecs` documents each hook."""

    def __init__(self) -> None:
        self._history, self._smoothing = GapHistory(), Smoothing()

    @hookimpl
    def process_setup(self) -> list[str]:
        return [f"{prefer_transformers.__module__}:{prefer_transformers.__name__}"]

    @hookimpl
    def options(self) -> Sequence[str]:
        return (*OPTIONS, *_CHOICES, *TRUNCATION_OPTIONS, "allow_spec_change")

    @hookimpl
    def configure(self, launch: Launch, options: Mapping[str, str]) -> dict[str, Any]:
        versions.TRANSFORMERS_FOR_TRAINING.require()
        settings: dict[str, Any] = {key: options.get(key, choices[0]) for key, choices in _CHOICES.items()}
        for key, value in settings.items():
            if value not in _CHOICES[key]:
                raise SettingError(f"{key}={value!r} is not one of {', '.join(_CHOICES[key])}")
        refuse(launch.features)
        spec, facts = choose_policy(launch, options)
        _check_reference(launch, spec, settings["reference"])
        settings["ratio"] = choose_ratio(settings["ratio"], launch, spec)
        if spec.reference_only:
            log.say(f"{', '.join(spec.reference_only)} has no kernels and runs the slow PyTorch reference")
        settings["truncation"], one_sided = choose_truncation(launch, spec, options)
        drafts = launch.having("exact_speculation")
        if drafts and launch.sampler == "vllm" and float(options.get("min_p", 0)):
            raise SettingError(f"vLLM cannot combine min_p with {drafts[0].setting}: remove one of them")
        guard = _choose_guard(launch, spec, options.get("on_gap"), one_sided)
        return {**settings, **facts, "spec": spec.to_dict(), **guard}

    @hookimpl
    def sampler_arguments(self, engine: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        spec = _spec(settings)
        return {
            "quantization": record.METHOD,
            "hf_overrides": {record.KEY: record.make_record(spec)},
            **({"tensor_parallel_size": 1} if settings["one_gpu"] else {}),
            **({"enforce_eager": True} if spec.reference_only else {}),
            # verl would fill in FlashInfer, which SGLang would take for the user's choice.
            **({"attention_backend": record.METHOD} if engine == "sglang" and spec.alignment == "strict" else {}),
        }

    @hookimpl
    def correction(self) -> Correction:
        # Under strict alignment every importance weight is 1, so this acts only if a setting or a fault opens a gap.
        return Correction("token", 2.0)

    @hookimpl
    def truncation(self, settings: Mapping[str, Any]) -> Truncation | None:
        return settings["truncation"] and Truncation(*settings["truncation"])

    @hookimpl
    def prepare_learner(self, model: nn.Module, role: str, settings: Mapping[str, Any]) -> None:
        if spec := _learner_spec(role, settings):
            convert(model, spec)

    @hookimpl
    def replace_experts(
        self, config: Any, role: str, settings: Mapping[str, Any]
    ) -> Experts | OnLinears | Strict | None:
        if not (spec := _learner_spec(role, settings)):
            return None
        setattr(config, record.KEY, record.make_record(spec))
        count = layer_count(config)
        specs = [spec.for_layer(index, count) for index in range(count)]
        layers = [
            self._smoothing.either(*(functools.partial(experts, spec=one) for one in (layer, layer.unquantized())))
            for layer in specs
        ]

        def ours(layer: int, *tensors: torch.Tensor, **options: bool) -> torch.Tensor:
            return layers[layer](*tensors, **options)

        if spec.alignment != "quantizer":
            return Strict(ours, spec) if spec.alignment == "strict" else ours
        for hidden, inner in settings["widths"]:
            transformer_engine.start(spec, hidden, inner, default_device())
        theirs = self._smoothing.either(functools.partial(transformer_engine.expert_rows, spec=spec), unquantized_rows)
        return OnLinears({index: theirs for index in range(count) if specs[index].quantized}, ours)

    @hookimpl
    def scorer(self, role: str, truncation: Truncation | None, settings: Mapping[str, Any]) -> StrictScorer | None:
        strict = _is_converted(role, settings) and _spec(settings).alignment == "strict"
        return StrictScorer(truncation) if strict else None

    @hookimpl
    def ratio_pass(self, settings: Mapping[str, Any]) -> Any:
        return self._smoothing if settings["ratio"] == "smooth" else None

    @hookimpl
    def export_weights(self, model: nn.Module, destination: Destination | None, settings: Mapping[str, Any]) -> Sender:
        return Sender(model, _spec(settings), destination)

    @hookimpl
    def receive_weights(self, model: Any) -> Receiver:
        # Our quantization method attached this while the engine loaded the model, as the first weights pass through it.
        if not hasattr(model, "nvfp4_updates"):
            raise SyncError(f"this sampler did not load its model with {record.METHOD}: run `nvfp4 doctor` on it")
        return model.nvfp4_updates.receiver

    @hookimpl
    def rollout_metrics(self, rollout: Rollout, settings: Mapping[str, Any]) -> dict[str, float]:
        metrics = gap_metrics(rollout) | staleness_metrics(rollout)
        cause = rollout.cause or likely_cause(settings["custom_loop"] or rollout.custom_loop)
        if settings["guarded"] and (fault := find_fault(rollout, _spec(settings), settings["known_cause"] or cause)):
            if settings["on_gap"] == "stop":
                raise fault
            log.warn(str(fault), stderr=False)
        if metrics["compared_tokens"] and (
            jump := self._history.report(rollout.step, metrics["logprob_gap_mean"], cause)
        ):
            log.warn(jump, stderr=False)
        return {f"nvfp4/{name}": value for name, value in metrics.items()}

    @hookimpl
    def stops_on_any_gap(self, settings: Mapping[str, Any]) -> bool:
        return settings["guarded"] and settings["on_gap"] == "stop"

    @hookimpl
    def needs_every_token(self, settings: Mapping[str, Any]) -> bool:
        return bool(settings["known_cause"]) or settings["custom_loop"]

    @hookimpl
    def wants_probe(self, settings: Mapping[str, Any]) -> bool:
        return settings["guarded"] and not settings["fresh"]

    @hookimpl
    def step_metrics(self, step: Step) -> dict[str, float]:
        metrics = {"sync_bytes": step.sync_bytes, "sync_seconds": step.sync_seconds}
        metrics |= {f"sync_{name}": value for name, value in step.export_statistics.items()}
        if step.clipped_shares:
            metrics["clipped_first_update"] = step.clipped_shares[0]
        if later := step.clipped_shares[1:]:
            metrics["clipped_later_updates"] = sum(later) / len(later)
        if step.ratio_passes:
            metrics |= {"ratio_passes": step.ratio_passes, "ratio_pass_seconds": step.ratio_pass_seconds}
        return {f"nvfp4/{name}": value for name, value in metrics.items()}


def _check_reference(launch: Launch, spec: ExecutionSpec, reference: str) -> None:
    """Names the settings that give the reference model another architecture. Raises if strict would ignore one."""
    if spec.alignment == "strict" and reference == "actor" and (ignored := launch.having("blocks_strict_reference")):
        raise SettingError(
            f"{ignored[0].setting}: a strict reference model would ignore it; {ignored[0].remedy}, "
            "or pass --nvfp4 reference=bf16"
        )
    for feature in launch.having("other_reference"):
        log.warn(f"{feature} makes the reference model differ from the actor, so their KL starts above 0", stderr=False)


def _choose_guard(launch: Launch, spec: ExecutionSpec, on_gap: str | None, one_sided: list[Feature]) -> dict[str, Any]:
    """Decides whether a gap counts as a fault in this launch, announces that, and returns the settings for it.

    `on_gap` is the user's own choice, if any. `one_sided` lists the settings that truncate in the sampler alone.
    """
    modified, stale = [*launch.having("modified_distribution"), *one_sided], launch.having("stale_rollouts")
    loops = launch.having("custom_loop")
    causes = [feature.setting for feature in modified]
    causes += [] if spec.alignment == "strict" else [f"alignment={spec.alignment}"]
    known_cause, guarded = " or ".join(causes), not causes or on_gap == "stop"
    for feature in modified:
        excuse = "" if guarded else ". A gap then does not stop the run"
        log.warn(
            f"{feature} can make the sampler's distribution differ from the learner's, which biases the "
            f"importance ratio{excuse}",
            stderr=False,
        )
    for feature in stale:
        log.say(f"{feature.setting} trains on rollouts of older weights, whose gap is reported by age and is no fault")

    outcome = "is reported" if on_gap == "warn" else "stops the run"
    if causes and guarded:
        log.say(f"on_gap=stop is set, so any gap stops the run, although {known_cause} is expected to open one")
    elif loops and guarded:
        log.say(
            f"{loops[0].setting} brings an agent loop, which must train on the context that it sampled from. "
            f"A gap {outcome}" + ("" if on_gap else "; for a loop that edits its context, pass --nvfp4 on_gap=warn")
        )
    elif stale and guarded:
        log.say(
            f"tokens with the learner's weights, or else a probe after each sync, have a gap of 0. Any other {outcome}"
        )
    elif guarded:
        log.say(f"the gap is exactly 0 with these settings, and any other value {outcome}")
    return {
        "exact": not (causes or loops or stale),
        "guarded": guarded,
        "known_cause": known_cause,
        "fresh": not stale,
        "custom_loop": bool(loops),
    }
