"""A plan as text and as an HTML report."""

import shlex
import textwrap
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from .. import record
from ..reporting.page import document, html_table
from ..reporting.plots import line_plot
from ..reporting.tables import Table, text_table
from ..spec import ExecutionSpec
from .flags import changed_fields, verl_flags
from .gpus import CPU_MEMORY, GIB, MAX_GPUS, MEASURED_GPU, NODE
from .job import Setting
from .memory import cpu_bytes, misfit
from .mismatch import Measurement
from .search import Row, quicker_preset

_HEADER = [
    *("\nsetting", "off-\npolicy", "sync\ninterval", "learner +\nsampler GPUs", "learner's\nlayout"),
    *("learner\nGiB", "sampler's\nlayout", "weights\nGiB"),
    *("tokens\nper s", "step\ns", "learner\nbusy", "sampler\nbusy", "slots\nused", "% of tokens\nby age", "\nmismatch"),
]


class Plan(NamedTuple):
    """All simulated settings, the recommended one, and the reason for it or for having none."""

    model: str
    rows: Sequence[Row]
    measurements: Sequence[Measurement]
    choice: Row | None
    reason: str
    remedies: Sequence[str] | None = None
    """If the job does not fit, other arguments with which it would."""


def _name(precision: str, spec: ExecutionSpec | None, base: ExecutionSpec) -> str:
    return " ".join([precision, *changed_fields(spec or base, base)])


def _base(plan: Plan) -> ExecutionSpec:
    return next((row.job.setting.spec for row in plan.rows if row.job.setting.spec), ExecutionSpec())


def _label(plan: Plan, setting: Setting) -> str:
    marks = " shared=quantized" * setting.quantize_shared + " (*)" * (not setting.runnable)
    marks += " (baseline)" * setting.baseline
    return _name(setting.precision, setting.spec, _base(plan)) + marks


def _gpus(row: Row) -> str:
    job = row.job
    return f"{job.learner_gpus} + {job.sampler_gpus}" if job.setting.sampler_gpus else f"{job.cluster.gpus} shared"


def _headline(plan: Plan) -> list[str]:
    job = plan.rows[0].job
    work, gpu = job.work, job.cluster.gpu
    basis = "measured" if gpu.name == MEASURED_GPU else "modelled from the data sheet"
    lines = [
        f"Model: {plan.model}, {job.shape.parameters:,} parameters",
        f"GPUs: {job.cluster} of {gpu.memory / GIB:.0f} GiB, "
        f"{gpu.bandwidth / 1e12:.3g} TB/s and {gpu.flops / 1e12:.0f} TFLOP/s ({basis})",
        f"Step: {work.batch:,} prompts of {work.prompt:,} tokens x {work.samples} responses, "
        f"with a median of {work.median:,} tokens and at most {work.horizon:,}",
    ]
    if any(row.job.setting.spec for row in plan.rows):
        lines.append(f"Spec: {_base(plan).describe()}")
    if recorded := record.recorded_spec(job.shape.config):
        lines.append(_origin(recorded, (plan.choice or plan.rows[0]).job.setting.spec))
    return lines


def _origin(recorded: ExecutionSpec, planned: ExecutionSpec | None) -> str:
    if planned is None:
        return f"This plan trains in BF16, and so changes the policy. The model records {recorded.describe()}"
    if differences := recorded.replace(alignment=planned.alignment).differences(planned):
        return f"This plan changes the spec that the model records: it has {differences} now"
    return "This plan keeps the spec that the model records"


def _cells(plan: Plan, row: Row) -> list[str]:
    setting, outcome, placement = row.job.setting, row.outcome, row.placement
    assert outcome
    basis = "measured" if len(outcome.lag) == 1 else "modelled"
    return [
        ("> " if row is plan.choice else "  ") + _label(plan, setting),
        *(str(setting.off_policy), str(setting.updates), _gpus(row), str(row.job.layout)),
        f"{placement.learner_bytes / GIB:.1f}",
        *(placement.sampler.describe(row.job), f"{placement.weight_bytes / GIB:.1f}"),
        *(f"{row.speed:,.0f}", f"{outcome.step:,.1f}"),
        *(f"{share:.0%}" for share in (outcome.learning / outcome.step, outcome.sampling / outcome.step)),
        f"{outcome.slots_used:.0%}",
        " ".join(f"{100 * share:.0f}" for share in outcome.staleness),
        "unknown" if row.mismatch is None else f"{row.mismatch:.3g} {basis}",
    ]


def _obstacle(plan: Plan, row: Row) -> tuple[str, str]:
    job, placement = row.job, row.placement
    part, gpus, updates = misfit(job, placement), job.learner_gpus, job.setting.updates
    usable = f"where {job.usable_memory / GIB:.1f} are usable"
    if part == "learner":
        return f"a learner on {gpus}", f"{placement.learner_bytes / GIB:,.1f} GiB on each GPU as {job.layout}, {usable}"
    if part == "cpu":
        need = (
            f"{cpu_bytes(job, True) / GIB:,.0f} GiB of CPU memory for each GPU, where {CPU_MEMORY // GIB} are assumed"
        )
        return f"a learner on {gpus}", need
    if part == "batch":
        unit = job.work.batch_unit(job.replicas, updates)
        return f"a learner on {gpus}, sync interval {updates}", f"a --batch that is a multiple of {unit}"
    which = f"of {_label(plan, job.setting)} on {_gpus(row)}"
    if part == "sync":
        return f"the weight sync {which}", f"{placement.sync_bytes / GIB:,.1f} GiB on each GPU, {usable}"
    need = f"room for one sequence beside {placement.weight_bytes / GIB:,.1f} GiB of weights on each GPU"
    return f"the sampler {which}", f"{need} as {placement.sampler.describe(job)}"


def _tables(plan: Plan) -> list[Table]:
    tables, rows = [], sorted((row for row in plan.rows if row.outcome), key=lambda row: -row.speed)
    if rows:
        caption = (
            f"Every figure is modelled unless it says measured. The costs were fitted on one {MEASURED_GPU}. "
            "No run on several GPUs has been timed. "
            "Memory is per GPU, and the weights are the sampler's. Age counts 0, 1, 2... weight syncs. Mismatch is the "
            "mean gap, in nats, between a token's log-probability when sampled and when trained on."
        )
        if any(row.mismatch is None for row in rows):
            caption += " It is unknown without a --report of that setting from `nvfp4 diagnose --json`."
        if not all(row.job.setting.runnable for row in rows):
            caption += " (*) is for comparison: neither verl nor the plugin can run it."
        if any(row.job.setting.baseline for row in rows):
            caption += " The baseline is stock verl with rollout.quantization=fp8, and is not recommended."
        if rows[0].job.cluster.gpu.narrow_cores:
            caption += " No kernel has been timed on FP4 or FP8 tensor cores: their full rate is assumed."
        tables.append(Table("Settings", caption, [_HEADER, *(_cells(plan, row) for row in rows)]))
    if obstacles := dict(_obstacle(plan, row) for row in plan.rows if not row.outcome):
        tables.append(Table("Ruled out", "Memory is modelled.", [["part", "needs"], *map(list, obstacles.items())]))
    if plan.measurements:
        cells = [["setting", "model", "equal weights", "after one update", "step size"]]
        for each in plan.measurements:
            name = _name("nvfp4" if each.spec else "bf16", each.spec, _base(plan))
            cells.append([name, each.model, *(f"{value:.3g}" for value in (each.gap, each.noise, each.step_size))])
        tables.append(Table("Reports", "Measured mean gaps, in nats.", cells))
    return tables


def _remedy(plan: Plan) -> list[str]:
    if plan.remedies is None:
        return []
    job = next((row.job for row in plan.rows if row.job.setting.spec), plan.rows[0].job)
    name, sentences = "NVFP4" if job.setting.spec else "BF16", []
    own = f"x{job.cluster.gpu.name}"
    if not any(own in each and "--bf16" not in each and "--learner" not in each for each in plan.remedies):
        sentences.append(f"As given, {name} fits no supported layout on up to {MAX_GPUS:,} {job.cluster.gpu.name}s.")
        if job.setting.spec and not job.setting.strict and not any(row.placement.cache_tokens for row in plan.rows):
            sentences.append(f"Without strict alignment our samplers have at most {NODE} GPUs.")
    if plan.remedies:
        sentences.append(f"{name} is modelled to fit with {', or with '.join(f'`{x}`' for x in plan.remedies)}.")
    return sentences


def _notes(plan: Plan, choice: Row) -> list[str]:
    job, sentences = choice.job, []
    for row in plan.rows:
        schedules = ((x.off_policy, x.sampler_gpus, x.updates) for x in (row.job.setting, job.setting))
        if row.outcome and row.job.setting.baseline and len(set(schedules)) == 1:
            sentences.append(f"It is modelled at {choice.speed / row.speed:.2f} times the speed of stock FP8.")
    if quicker := quicker_preset(choice):
        sentences.append(f"With `--nvfp4 preset={quicker[0]}` it would be {quicker[1]:.2f} times as fast as this.")
    if job.setting.spec and choice.placement.sampler.data > 1:
        sentences.append("Its samplers have data-parallel attention, which the plugin has not run on several GPUs.")
    if offloaded := cpu_bytes(job, choice.placement.offload) * min(NODE, job.learner_gpus):
        sentences.append(f"The learner offloads about {offloaded / GIB:,.0f} GiB to each node's CPU memory.")
    return sentences


def _advice(plan: Plan) -> tuple[str, str]:
    """The recommendation in sentences, and its flags."""
    if not plan.choice:
        return " ".join([f"Nothing is recommended, as {plan.reason}.", *_remedy(plan)]), ""
    flags = " \\\n".join(f"  {shlex.quote(flag)}" for flag in verl_flags(plan.choice.job, plan.choice.placement))
    sentences = *_remedy(plan), f"Recommended (>): {plan.reason}.", *_notes(plan, plan.choice)
    return " ".join([*sentences, "Add to `python -m verl.trainer.main_ppo`:"]), flags


def as_text(plan: Plan) -> str:
    """The plan as the command prints it."""
    sentence, flags = _advice(plan)
    tables = (line for table in _tables(plan) for line in text_table(table))
    lines = textwrap.wrap(sentence, 110, break_on_hyphens=False)
    return "\n".join([*_headline(plan), *tables, "", *lines, "", flags]).rstrip()


def plots(plan: Plan) -> list[str]:
    """SVG plots of speed against off-policy steps and, where it is known, against mismatch."""
    by_lag: dict[str, dict[float, float]] = {}
    by_mismatch: dict[str, list[tuple[float, float]]] = {}
    for row in sorted((row for row in plan.rows if row.outcome), key=lambda row: row.speed):
        label = _label(plan, row.job.setting)
        by_lag.setdefault(label, {})[row.job.setting.off_policy] = row.speed
        if row.mismatch is not None:
            # A faster setting replaces those with as much mismatch or more.
            kept = [point for point in by_mismatch.get(label, []) if point[0] < 1000 * row.mismatch]
            by_mismatch[label] = [*kept, (1000 * row.mismatch, row.speed)]
    labels = sorted(by_lag, key=lambda label: (label not in by_mismatch, label))  # for equal colours in both plots
    series = {
        "off-policy steps": {label: sorted(by_lag[label].items()) for label in labels},
        "expected mismatch (thousandths of a nat)": {label: by_mismatch[label] for label in labels[: len(by_mismatch)]},
    }
    speed = "most tokens per second (modelled)"
    return [line_plot(lines, x, speed, log_x=False, log_y=False) for x, lines in series.items() if lines]


def as_html(plan: Plan) -> str:
    """The plan and its plots as a self-contained HTML document."""
    sentence, flags = _advice(plan)
    notes = (f'<p class="note">{escape(line)}</p>' for line in _headline(plan))
    advice = f"<p>{escape(sentence)}</p><pre>{escape(flags)}</pre>"
    return document("nvfp4 plan", ["<h1>RL plan</h1>", *notes, *plots(plan), *map(html_table, _tables(plan)), advice])
