"""Lists the settings to compare, simulates each, and chooses one."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..decoder.families import has_delta_nets, has_latent_attention
from ..errors import SettingError
from ..models.alignment import resolve_alignment
from ..spec import ExecutionSpec
from .costs import Costs
from .fitting import lay_out
from .gpus import Cluster
from .job import STOCK, Job, Setting, Workload
from .memory import Placement, misfit, placements
from .mismatch import Measurement
from .shape import Shape
from .simulator import Outcome, rollout_seconds, simulate

MAX_SETTINGS, MAX_SEQUENCES = 256, 2**21
_MARGIN = 1.05
"""The least modelled gain for which the plan chooses data-parallel attention, or suggests another preset."""


class Knobs(NamedTuple):
    """The values to combine."""

    spec: ExecutionSpec
    precision: Sequence[str]
    backward: Sequence[str]
    bf16_last_layers: Sequence[float]
    shared_experts: Sequence[str]
    off_policy: Sequence[int]
    sampler_gpus: Sequence[int]
    updates: Sequence[int]
    ratio: str


class Row(NamedTuple):
    """One setting with its simulated result."""

    job: Job
    placement: Placement
    outcome: Outcome | None
    """None if the setting does not fit."""
    mismatch: float | None = None

    @property
    def speed(self) -> float:
        return self.outcome.tokens_per_second if self.outcome else 0.0


def usual_splits(cluster: Cluster, work: Workload, updates: int) -> list[int]:
    """Returns default sampler GPU counts: 0 (colocated), and about a quarter, half and three quarters of the GPUs."""
    splits = [n for n in cluster.splits() if work.batch % work.batch_unit(cluster.gpus - n, updates) == 0]
    return [0, *(min(splits, key=lambda n: abs(4 * n - part * cluster.gpus)) for part in (1, 2, 3) if splits)]


def settings(shape: Shape, cluster: Cluster, work: Workload, knobs: Knobs) -> list[Setting]:
    """Every combination of the knobs. Raises `SettingError` if they are too many, or do not suit the job."""
    _check(shape, cluster, work, knobs)
    schedules = [pair for pair in itertools.product(knobs.off_policy, knobs.sampler_gpus) if pair[0] or not pair[1]]
    if not schedules:
        raise SettingError("samplers on GPUs of their own run ahead: give --off-policy 1 or more, or --sampler-gpus 0")
    arithmetic: list[tuple[str, ExecutionSpec | None, bool]] = [(x, None, False) for x in STOCK if x in knobs.precision]
    quantized = [precision for precision in knobs.precision if precision not in STOCK]
    for precision, backward, last, shared in itertools.product(
        quantized, knobs.backward, knobs.bf16_last_layers, knobs.shared_experts
    ):
        spec = resolve_alignment(knobs.spec.replace(backward=backward, bf16_last_layers=last), shape.config)[0]
        arithmetic.append((precision, spec, shared == "quantized"))
    count = len(arithmetic) * len(schedules) * len(knobs.updates)
    if count > MAX_SETTINGS or count * work.sequences > MAX_SEQUENCES:
        most = min(MAX_SETTINGS, MAX_SEQUENCES // work.sequences)
        raise SettingError(
            f"the knobs give {count} settings, and with {work.sequences:,} responses per step the most is {most}: "
            "give fewer values, or a smaller --batch"
        )
    return [
        Setting(
            precision=kind,
            spec=spec,
            quantize_shared=shared,
            off_policy=lag,
            sampler_gpus=gpus,
            updates=updates,
            ratio=knobs.ratio,
        )
        for (kind, spec, shared), (lag, gpus), updates in itertools.product(arithmetic, schedules, knobs.updates)
    ]


def _check(shape: Shape, cluster: Cluster, work: Workload, knobs: Knobs) -> None:
    spec, splits = knobs.spec, cluster.splits()
    if work.longest > shape.positions:
        raise SettingError(
            f"a prompt and its response take {work.longest:,} positions, and the model has {shape.positions:,}: "
            "lower --horizon or --prompt-length"
        )
    if work.median > work.horizon:
        raise SettingError(f"--median-length {work.median} is beyond --horizon {work.horizon}")
    for updates in knobs.updates:
        if work.batch % updates:
            raise SettingError(f"--batch {work.batch} cannot be divided into --sync-interval {updates} equal updates")
    for gpus in knobs.sampler_gpus:
        if gpus and gpus not in splits:
            more = f", or a multiple of {splits.step} below {cluster.gpus}" * bool(splits)
            raise SettingError(f"--sampler-gpus {gpus} is no split of {cluster}: give 0{more}")
    if "quantized" in knobs.shared_experts and not shape.shared:
        raise SettingError("--shared-experts quantized: the model has no shared experts")
    if set(knobs.precision) <= set(STOCK):
        return
    if not spec.quantized:
        raise SettingError("weight_scale=none quantizes nothing: use --precision bf16")
    if spec.reference_only or spec.alignment == "quantizer":
        foreign = ", ".join(spec.reference_only) or "alignment=quantizer"
        raise SettingError(
            f"{foreign} does not run on our kernels, so its speed is not modelled: change it with --nvfp4"
        )


def _fastest(job: Job, options: Sequence[Placement]) -> tuple[Placement, Outcome]:
    """Returns the placement that samples fastest, unless that needs data-parallel attention for too small a gain."""
    batches = 2 if job.setting.off_policy else 1
    ranked = sorted(
        options, key=lambda each: rollout_seconds(job, each, batches) / batches + Costs(job).sync(each.sampler)
    )
    best, plain = ranked[0], next((each for each in ranked if each.sampler.data == 1), ranked[0])
    outcome = simulate(job, plain)
    if best is not plain and (faster := simulate(job, best)).tokens_per_second > _MARGIN * outcome.tokens_per_second:
        return best, faster
    return plain, outcome


def evaluate(job: Job, measurements: Sequence[Measurement]) -> Row:
    """Simulates the job in its fastest layout. The mismatch is from the first report that covers it."""
    options = placements(job := lay_out(job))
    if not (fitting := [placement for placement in options if not misfit(job, placement)]):
        return Row(job, min(options, key=lambda each: (-each.cache_tokens, each.weight_bytes)), None)
    placement, outcome = _fastest(job, fitting)
    known = (each.expected(outcome.lag) for each in measurements if each.covers(job.setting))
    return Row(job, placement, outcome, next(known, None))


def quicker_preset(choice: Row) -> tuple[str, float] | None:
    """Returns the W4A16 preset that would speed up a W4A4 choice on GPUs without FP4 tensor cores, and by how much."""
    job, spec, config = choice.job, choice.job.setting.spec, choice.job.shape.config
    if spec is None or spec.activation_scale == "none" or job.cluster.gpu.narrow_cores:
        return None
    int8_cache = job.setting.strict and not (has_delta_nets(config) or has_latent_attention(config))
    name = "fast" if int8_cache else "w4a16"
    setting = dataclasses.replace(job.setting, spec=ExecutionSpec.preset(name, alignment=spec.alignment))
    gain = evaluate(dataclasses.replace(job, setting=setting), []).speed / choice.speed
    return (name, gain) if gain > _MARGIN else None


def recommend(rows: Sequence[Row], budget: float | None) -> tuple[Row | None, str]:
    """Returns the best row within the mismatch budget, or None, and the reason."""
    usable = [row for row in rows if row.outcome and row.job.setting.candidate]
    if not usable:
        if any(row.job.setting.candidate for row in rows):
            return None, "every setting is ruled out" + ", but for comparisons" * any(row.outcome for row in rows)
        if any(row.job.setting.baseline for row in rows):
            return None, "stock FP8 is only a baseline: add nvfp4 or bf16 to --precision"
        return None, "verl and the plugin can run none of these settings"
    if budget is None:
        # Without a budget there is no telling how much staleness is acceptable, so take the least.
        least = min(row.job.setting.off_policy for row in usable)
        usable = [row for row in usable if row.job.setting.off_policy == least]
        reason = "the fastest setting with the fewest off-policy steps, as there is no --max-mismatch"
    elif not (known := [row.mismatch for row in usable if row.mismatch is not None]):
        return None, "no report covers a setting that can run: diagnose with the same --nvfp4 options"
    elif min(known) > budget:
        return None, f"no setting stays within {budget:g} nats, and the least is {min(known):.3g}"
    else:
        usable = [row for row in usable if row.mismatch is not None and row.mismatch <= budget]
        reason = f"the fastest setting that is expected to stay within {budget:g} nats"
    return max(usable, key=lambda row: (row.speed, -(row.mismatch or 0))), reason
