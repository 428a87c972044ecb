"""A whole diagnosis, from a request to the report that `docs/diagnose.md` describes."""

import dataclasses
import gc
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..checkpoints.files import read_weights
from ..checkpoints.tensors import Located
from ..errors import SettingError
from ..models.layout import find_experts
from ..models.loading import default_device, load_config, load_skeleton, load_tokenizer, read_config
from ..ops.backend import describe
from ..plugins.alignment import align
from ..prompts.files import load_prompts
from ..reporting import DIAGNOSIS_VERSION
from ..reporting.statistics import CLIP_RANGE, DRAWS, Gaps
from ..samplers import engine_features
from ..samplers.frozen import FrozenSampler, Sample
from ..spec import ExecutionSpec
from .controls import run_controls
from .learner import Learner
from .observe import Sampling, observe
from .verdict import Report, find_causes

_NOISE_SEQUENCES = 16


@dataclasses.dataclass(frozen=True)
class Request:
    """The inputs of a diagnosis. Most fields are the options of `nvfp4 diagnose`."""

    model: str
    engine: str
    learner_spec: ExecutionSpec | None
    """None means stock BF16, here and for the sampler."""
    sampler_spec: ExecutionSpec | None
    sampler_model: str | None = None
    engine_arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    prompts: Path | None = None
    sequences: int = 64
    tokens: int = 32
    temperature: float = 1.0
    sampler_temperature: float | None = None
    step_size: float = 1e-6
    control: bool = True
    seed: int = 0
    prepare_sampler: Callable[[FrozenSampler], None] | None = None
    """Is called with the sampler before it generates, for instance to repeat a suspect weight update."""


def diagnose(request: Request) -> Report:
    """Samples with the engine, scores the same tokens with the learner, and returns the report.

    Raises SettingError for a model, spec, prompt or engine setting that cannot run.
    """
    config, tokenizer = load_config(request.model), load_tokenizer(request.model)
    learner_spec, sampler_spec, notes = _resolve(request, config)
    text = config.get_text_config()
    prompts = load_prompts(request.prompts, tokenizer, text.vocab_size, request.sequences, request.seed)
    if (longest := max(map(len, prompts)) + request.tokens) > text.max_position_embeddings:
        raise SettingError(
            f"a prompt and its response take {longest} positions, more than the model has: lower --tokens"
        )
    _check_checkpoints(request, config)
    owners = [sequence % len(prompts) for sequence in range(request.sequences)]
    sampling = Sampling(
        engine=request.engine,
        model=request.sampler_model or request.model,
        spec=sampler_spec,
        arguments=request.engine_arguments,
        prompts=[prompts[owner] for owner in owners],
        tokens=request.tokens,
        temperature=request.sampler_temperature or request.temperature,
        seed=request.seed,
        prepare=request.prepare_sampler,
    )
    ends = {getattr(tokenizer, "eos_token_id", None)}
    seen, control = observe(sampling), []
    if request.control and (learner_spec or sampler_spec):
        _free_memory()
        plain = {"model": request.model, "temperature": request.temperature, "spec": None, "prepare": None, "probes": 0}
        dropped = ["kv_cache_dtype"] if sampler_spec and sampler_spec.kv_cache == "int8" else []
        dropped += [] if torch.cuda.is_available() else ["enable_expert_parallel"]  # vLLM's CPU experts lack it
        plain["arguments"] = {key: value for key, value in sampling.arguments.items() if key not in dropped}
        control = [_until_end(sample, ends) for sample in observe(dataclasses.replace(sampling, **plain)).samples]  # type: ignore[arg-type]
    _free_memory()
    samples, learner = [_until_end(sample, ends) for sample in seen.samples], Learner(request.model)

    def gaps(differences: np.ndarray, of: Sequence[Sample]) -> Gaps:
        clusters = np.repeat(owners[: len(of)], [len(sample.response) for sample in of])
        return Gaps(differences, clusters, min(len(prompts), len(of)), request.seed)

    few = samples[:_NOISE_SEQUENCES]
    before = {"bf16": (None, learner.score(few, request.temperature, "scoring in BF16"))}
    baseline = (
        gaps(learner.score(control, request.temperature, "control") - _sampled(control), control) if control else None
    )
    learner.use(learner_spec)
    scores = learner.score(samples, request.temperature, "scoring")
    main = gaps(scores - _sampled(samples), samples)
    report: Report = {
        "version": DIAGNOSIS_VERSION,
        "model": request.model,
        "platform": describe(default_device(), learner_spec),
        "alignment": _alignment(learner_spec, seen.spec),
        "notes": notes,
        "learner": {"spec": learner_spec and learner_spec.to_dict(), "temperature": request.temperature},
        "sampler": {
            "engine": request.engine,
            "ranks": seen.ranks,
            "spec": seen.spec and seen.spec.to_dict(),
            "temperature": sampling.temperature,
        },
        "prompts": len(prompts),
        "sequences": len(samples),
        "tokens": len(scores),
        "bootstrap_draws": DRAWS,
        "clip_range": CLIP_RANGE,
        "logprob_gap": main.summary(),
        "bf16_control": baseline and baseline.summary(),
        "difference_from_control": baseline and main.summary(minus=baseline),
        "tails": {"run": main.tail(), **({"bf16_control": baseline.tail()} if baseline else {})},
        "worst_tokens": _worst_tokens(samples, scores, tokenizer),
        **run_controls(learner, seen, request.temperature),
    }

    if learner_spec:
        before["learner"] = learner_spec, scores[: len(_sampled(few))]  # type: ignore[assignment]
    learner.take_step(request.step_size, request.seed)
    report["update_noise"] = {"step_size": request.step_size}
    for name, (spec, earlier) in before.items():
        learner.use(spec)
        report["update_noise"][name] = gaps(
            learner.score(few, request.temperature, "after a step") - earlier, few
        ).summary()
    report["findings"] = [finding._asdict() for finding in find_causes(report)]
    return report


def _resolve(request: Request, config: Any) -> tuple[ExecutionSpec | None, ExecutionSpec | None, list[str]]:
    """Rejects what cannot run before anything loads, and resolves `alignment=auto` as a training run would."""
    if importlib.util.find_spec(request.engine) is None:
        raise SettingError(f"{request.engine} is not installed: install it, or use --sampler transformers")
    model = load_skeleton(config)
    find_experts(model, ExecutionSpec().unquantized())
    features = [] if request.engine == "transformers" else engine_features(request.engine, request.engine_arguments, {})
    specs, notes = [], list[str]()
    for spec in (request.learner_spec, request.sampler_spec):
        if spec is not None:
            find_experts(model, spec)
            spec, notes = align(spec, config, features)
        specs.append(spec)
    return specs[0], specs[1], notes if specs[0] == specs[1] else []


def _check_checkpoints(request: Request, config: Any) -> None:
    """Checks the files' headers before an engine starts, because engines leave a missing tensor uninitialized."""
    checkpoints = {request.model: config}
    if other := request.sampler_model:
        theirs = read_config(other)
        for key in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_experts_per_tok"):
            ours, found = (getattr(each.get_text_config(), key, None) for each in (config, theirs))
            if found != ours:
                raise SettingError(f"--sampler-model {other} has {key}={found}, not {ours}: give the same architecture")
        # A quantized checkpoint has tensors of its own, which the engine's method checks.
        if not getattr(theirs, "quantization_config", None):
            checkpoints[other] = theirs
    for path, each in checkpoints.items():
        stored = read_weights(path, each)
        try:
            Located(load_skeleton(each), stored)
        except SettingError as error:
            raise SettingError(f"{path}: {error}") from None


def _alignment(learner: ExecutionSpec | None, sampler: ExecutionSpec | None) -> str:
    if (
        learner is None
        or sampler is None
        or learner.replace(alignment=sampler.alignment, backward=sampler.backward) != sampler
    ):
        return "none"
    return "strict" if learner.alignment == sampler.alignment == "strict" else "experts"


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _until_end(sample: Sample, ends: set[int | None]) -> Sample:
    length = next((at + 1 for at, token in enumerate(sample.response) if token in ends), None)
    return Sample(sample.prompt, sample.response[:length], sample.logprobs[:length])


def _sampled(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([value for sample in samples for value in sample.logprobs], dtype=np.float32)


def _worst_tokens(samples: Sequence[Sample], scores: np.ndarray, tokenizer: Any) -> list[dict[str, Any]]:
    show = tokenizer.decode if tokenizer else lambda ids: " ".join(map(str, ids)) + " "
    sizes = np.nan_to_num(np.abs(scores - _sampled(samples)), nan=np.inf)
    starts = np.cumsum([0, *(len(sample.response) for sample in samples)])
    worst = []
    for flat in np.argsort(-sizes, kind="stable")[: min(5, np.count_nonzero(sizes))]:
        sequence = int(np.searchsorted(starts, flat, side="right")) - 1
        sample, at = samples[sequence], int(flat - starts[sequence])
        worst.append(
            {
                "sequence": sequence,
                "context": show((sample.prompt + sample.response[:at])[-48:]),
                "token": show(sample.response[at : at + 1]),
                "learner": float(scores[flat]),
                "sampler": sample.logprobs[at],
            }
        )
    return worst
