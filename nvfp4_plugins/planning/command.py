"""The command line of `nvfp4 plan`."""

import argparse
import dataclasses
import math
import shlex
from typing import Any

from .. import record
from ..arguments import check_outputs, local_path, read_spec, spec_files, within, write_output
from ..errors import SettingError
from ..plugins.manager import parse_options
from ..reporting.plots import require_plots
from ..spec import ExecutionSpec
from .gpus import GPUS, MAX_GPUS, Cluster
from .job import WEIGHT_BYTES, Job, Workload
from .layouts import LEARNERS

_LENGTH = within(int, 1, 2**20)


def register(commands: Any) -> None:
    """Adds `plan` to the subparsers of the `nvfp4` command."""
    parser = commands.add_parser("plan", help="simulate an RL job, and choose its settings", allow_abbrev=False)
    parser.set_defaults(run=_plan)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder or hub name; only its config is read")
    add("--gpus", required=True, metavar="NxGPU", help=f"such as 8xH100; the GPUs are {', '.join(GPUS)}")
    add("--nvfp4", action="append", default=[], metavar="KEY=VALUE", help="changes the model's spec, or sets ratio=own")
    add(
        "--report", action="extend", nargs="+", type=local_path, default=[], metavar="FILE", help="from diagnose --json"
    )
    add("--max-mismatch", type=within(float, 0, math.inf), metavar="NATS", help="the budget for the recommendation")
    add("--html", type=local_path, metavar="FILE", help="write the plan and its plots as one page")
    text = "default: fsdp2 where it fits one node, and otherwise the faster"
    add("--learner", type=str.lower, choices=LEARNERS, help=text)
    text = "of each GPU's memory, to leave free (default: 0.05 for fsdp2, 0.1 for megatron)"
    add("--headroom", type=within(float, 0, 0.5), metavar="SHARE", help=text)

    work, defaults = parser.add_argument_group("the work of one step"), Workload()
    text = f"prompts between two weight syncs (default: {defaults.batch}, rounded up to divide among the GPUs)"
    work.add_argument("--batch", type=within(int, 1, 4096), metavar="N", help=text)
    for flag, name, kind, text in (
        ("--samples", "samples", within(int, 1, 64), "responses per prompt"),
        ("--prompt-length", "prompt", _LENGTH, "tokens of a prompt"),
        ("--horizon", "horizon", _LENGTH, "the most tokens of a response"),
        ("--spread", "spread", within(float, 0, 3), "the standard deviation of a response length's logarithm"),
        ("--seed", "seed", within(int, 0, 2**31 - 1), "seeds the random response lengths"),
    ):
        default = getattr(defaults, name)
        work.add_argument(flag, dest=name, type=kind, default=default, metavar="N", help=f"{text} (default: {default})")
    work.add_argument("--median-length", type=_LENGTH, metavar="N", help="in tokens (default: the horizon / 4)")

    knobs = parser.add_argument_group("knobs", "Each takes several values, and all combinations are simulated.")

    def knob(flag: str, text: str, **options: Any) -> None:
        knobs.add_argument(flag, action="extend", nargs="+", help=text, **options)

    knob("--off-policy", "the most syncs that a token may lag (default: 0 1 2 4)", type=within(int, 0, 16), metavar="N")
    knob("--sync-interval", "updates between two weight syncs (default: 4)", type=within(int, 1, 64), metavar="N")
    text = "GPUs that only sample, or 0 to share all (default: 0 and up to three splits)"
    knob("--sampler-gpus", text, type=within(int, 0, MAX_GPUS), metavar="N")
    knob(
        "--precision", "default: all, or nvfp4 if the model records a spec", type=str.lower, choices=list(WEIGHT_BYTES)
    )
    knob("--backward", "default: the spec's", choices=("dequantized", "original"))
    knob("--bf16-last-layers", "default: the spec's", type=float, metavar="SHARE")
    knob("--shared-experts", "default: bf16", type=str.lower, choices=("bf16", "quantized"))


def _read_options(pairs: list[str], base: ExecutionSpec | None) -> tuple[ExecutionSpec, str]:
    """Returns the spec and the `ratio` option from the values of `--nvfp4`."""
    ratio = parse_options("--nvfp4", pairs).get("ratio", "auto")
    if ratio not in ("auto", "own"):
        raise SettingError(f"a plan takes ratio=auto or ratio=own, not {ratio!r}")
    return read_spec([pair for pair in pairs if not pair.startswith("ratio=")], base), ratio


def _plan(arguments: argparse.Namespace) -> int:
    cluster, page = Cluster.parse(arguments.gpus), arguments.html
    if arguments.max_mismatch is not None and not arguments.report:
        raise SettingError("--max-mismatch needs a --report: write one with `nvfp4 diagnose MODEL --json FILE`")
    same_name = {name: getattr(arguments, name) for name in ("samples", "prompt", "horizon", "spread", "seed")}
    work = Workload(median=arguments.median_length or -(-arguments.horizon // 4), **same_name)
    intervals = arguments.sync_interval or [math.gcd(4, arguments.batch or 4)]
    unit = work.batch_unit(cluster.gpus, math.lcm(*intervals))
    work = dataclasses.replace(work, batch=arguments.batch or -(-work.batch // unit) * unit)

    from ..checkpoints.published import read_published
    from ..models.loading import load_config, model_files
    from . import report, search
    from .fitting import remedies
    from .mismatch import read_report
    from .shape import Shape

    if published := read_published(arguments.model):
        config, files = published.config, [path for path in published.folder.glob("*") if path.suffix != ".html"]
    else:
        config, files = load_config(arguments.model), model_files(arguments.model)
    check_outputs({"--html": page}, [*arguments.report, *spec_files(arguments.nvfp4), *files])
    if page:
        require_plots("--html")
    recorded = record.recorded_spec(config)
    # As in training, the alignment is chosen afresh.
    spec, ratio = _read_options(arguments.nvfp4, recorded and recorded.replace(alignment="auto"))

    def values(name: str, *default: Any) -> list[Any]:
        return list(dict.fromkeys(getattr(arguments, name) or default))

    knobs = search.Knobs(
        spec,
        precision=values("precision", *(["nvfp4"] if recorded else WEIGHT_BYTES)),
        backward=values("backward", spec.backward),
        bf16_last_layers=values("bf16_last_layers", spec.bf16_last_layers),
        shared_experts=values("shared_experts", "bf16"),
        off_policy=values("off_policy", 0, 1, 2, 4),
        sampler_gpus=values("sampler_gpus", *search.usual_splits(cluster, work, intervals[0])),
        updates=values("sync_interval", *intervals),
        ratio=ratio,
    )
    shape = Shape(config)
    measurements = [each for path in arguments.report for each in read_report(path, shape)]
    if arguments.learner == "megatron" and not shape.suits_megatron:
        raise SettingError("this model is not strict under Megatron, so that is not planned: use --learner fsdp2")
    limits = {"learners": (arguments.learner,) if arguments.learner else LEARNERS, "headroom": arguments.headroom}
    jobs = [Job(shape, cluster, work, setting, **limits) for setting in search.settings(shape, cluster, work, knobs)]
    rows = [search.evaluate(job, measurements) for job in jobs]
    plan = report.Plan(arguments.model, rows, measurements, *search.recommend(rows, arguments.max_mismatch))
    # Suggest remedies if no NVFP4 setting fits, even when BF16 does.
    wanted = [row for row in rows if row.job.setting.candidate]
    wanted = [row for row in wanted if row.job.setting.spec] or wanted
    if wanted and not any(row.outcome for row in wanted):
        plan = plan._replace(remedies=remedies([row.job for row in wanted]))
    if published:
        command = f"nvfp4 dequantize {shlex.quote(arguments.model)} OUT"
        print(f"The checkpoint is in {published.form}. The plan is for its BF16 master weights: run `{command}`.\n")
    print(report.as_text(plan))
    if page:
        write_output(page, report.as_html(plan))
    return int(plan.choice is None)
