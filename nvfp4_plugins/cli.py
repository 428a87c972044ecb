"""The `nvfp4` command."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import __version__, patching
from .arguments import PROMPTS_HELP, check_outputs, local_path, read_spec, spec_files, within, write_output
from .errors import SettingError, SyncError, unknown
from .export import command as export
from .planning import command as plan
from .plugins.manager import parse_options
from .reporting.plots import require_plots
from .spec import ExecutionSpec
from .yaml_text import read_yaml

BF16 = "bf16"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Reports a usage error in one line, without argparse's usage text."""
        self.exit(2, f"nvfp4: error: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nvfp4", description="Tools for RL with NVFP4 experts.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("doctor", help="check the trainers, engines and kernels here").set_defaults(run=_doctor)

    patch = commands.add_parser("patch", help="show, apply or revert our patches to trainers and engines")
    patch.set_defaults(run=_patch)
    patch.add_argument("action", choices=("status", "apply", "revert"))
    names = ", ".join(patching.PACKAGES)
    patch.add_argument("packages", nargs="*", metavar="PACKAGE", help=f"{names} (default: all installed)")

    run = commands.add_parser("run", help="run a trainer with the plugin, without patching it")
    run.set_defaults(run=_run)
    run.add_argument("trainer", choices=("openrlhf",))
    run.add_argument("rest", nargs=argparse.REMAINDER, metavar="...", help="train_ppo_ray's arguments, and --nvfp4")

    diagnose = commands.add_parser("diagnose", help="show where a learner and a sampler part ways", allow_abbrev=False)
    diagnose.set_defaults(run=_diagnose)
    add, pairs = diagnose.add_argument, {"action": "append", "default": [], "metavar": "KEY=VALUE"}
    add("model", metavar="MODEL", help="a BF16 checkpoint's folder or hub name")
    add("--sampler", required=True, choices=("vllm", "sglang", "transformers"))
    add("--prompts", type=local_path, metavar="FILE", help=PROMPTS_HELP)
    for flag, text in {
        "--nvfp4": f"the spec of both sides, or {BF16} for stock code (default: the checkpoint's, or default)",
        "--learner-nvfp4": f"changes the learner's spec, or {BF16}",
        "--sampler-nvfp4": f"changes the sampler's spec, or {BF16}",
        "--engine": "an argument for vllm.LLM, sglang.Engine or from_pretrained; the value is YAML",
    }.items():
        add(flag, help=text, **pairs)  # type: ignore[arg-type]
    add("--sampler-model", metavar="MODEL", help="the sampler's checkpoint, if it is another")
    add("--sequences", type=within(int, 1, 4096), default=64, metavar="N", help="default: 64")
    add("--tokens", type=within(int, 1, 4096), default=32, metavar="N", help="per sequence (default: 32)")
    add("--temperature", type=within(float, 0.01, 100), default=1.0, metavar="T", help="default: 1")
    add("--sampler-temperature", type=within(float, 0.01, 100), metavar="T", help="if it is another")
    add("--step-size", type=within(float, 0, 1), default=1e-6, metavar="LR", help="for update noise (default: 1e-6)")
    add("--no-control", dest="control", action="store_false", help="skip the second run, in BF16")
    add("--seed", type=within(int, 0, 2**31 - 1), default=0, metavar="N")
    add("--json", type=local_path, metavar="FILE", help="write the report as JSON")
    add("--html", type=local_path, metavar="FILE", help="write the report as one page")
    add("--max-gap", type=within(float, 0, math.inf), metavar="X", help="exit with 1 if any token's gap exceeds X")

    export.register(commands)
    plan.register(commands)
    return parser


def _doctor(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from .diagnosis.doctor import examine

    failures = 0
    for result in examine():
        print(f"{result.status:7} {result.subject:36} {result.detail}", flush=True)
        failures += result.status == "FAILED"
    print(f"\n{failures} of the checks failed." if failures else "\nAll is well.")
    return int(failures > 0)


def _patch(arguments: argparse.Namespace) -> int:
    for package in set(arguments.packages) - set(patching.PACKAGES):
        raise unknown("package", package, patching.PACKAGES)
    packages = list(dict.fromkeys(arguments.packages or filter(patching.installed_release, patching.PACKAGES)))
    if not packages and arguments.action != "status":
        raise SettingError(f"none of {', '.join(patching.PACKAGES)} is installed in this environment")
    changed = [] if arguments.action == "status" else patching.change(packages, revert=arguments.action == "revert")
    for package in packages or patching.PACKAGES:
        note = "" if arguments.action == "status" or package in changed else " (as before)"
        print(f"{package:9} {patching.installed_release(package) or '':8} {patching.state(package)}{note}")
    return 0


def _run(arguments: argparse.Namespace) -> int:
    from .learners.openrlhf.entry import run

    run(arguments.rest)
    return 0


def _side_spec(recorded: ExecutionSpec | None, both: list[str], own: list[str]) -> ExecutionSpec | None:
    """Resolves the learner's or the sampler's spec from the shared options and its own. None means stock BF16."""
    for given in (own, both):
        if BF16 in given and len(given) > 1:
            raise SettingError(f"{BF16} runs stock code and takes no KEY=VALUE beside it")
    if (own or both) == [BF16]:
        return None
    return read_spec([pair for pair in both + own if pair != BF16], recorded)


def _diagnose(arguments: argparse.Namespace) -> int:
    # On a CPU the operations are small, and OpenMP's idle threads would spin between them. Torch reads this on import.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    engine = {}
    for key, value in parse_options("--engine", arguments.engine).items():
        try:
            engine[key] = read_yaml(value)
        except SettingError as error:
            raise SettingError(f"--engine {key}: {error}") from None

    for model in filter(os.path.isfile, filter(None, (arguments.model, arguments.sampler_model))):
        raise SettingError(f"{model} is a file: give the checkpoint's folder")

    from .diagnosis import page, tables
    from .diagnosis.diagnose import Request, diagnose
    from .models.loading import load_config, model_files
    from .record import recorded_spec

    recorded = recorded_spec(load_config(arguments.model))
    inputs = [arguments.prompts, *spec_files(arguments.nvfp4 + arguments.learner_nvfp4 + arguments.sampler_nvfp4)]
    inputs += [path for model in (arguments.model, arguments.sampler_model) if model for path in model_files(model)]
    check_outputs({"--json": arguments.json, "--html": arguments.html}, inputs)
    if arguments.html:
        require_plots("--html")
    specs = (_side_spec(recorded, arguments.nvfp4, own) for own in (arguments.learner_nvfp4, arguments.sampler_nvfp4))
    same_name = ("sampler_model", "prompts", "sequences", "tokens", "temperature", "sampler_temperature", "step_size")
    rest = {name: getattr(arguments, name) for name in (*same_name, "control", "seed")}
    report = diagnose(
        Request(arguments.model, arguments.sampler, next(specs), next(specs), engine_arguments=engine, **rest)
    )
    print(tables.as_text(report))
    for path, render in ((arguments.json, tables.as_json), (arguments.html, page.as_html)):
        if path:
            write_output(path, render(report))
    largest = report["logprob_gap"]["max"]
    if arguments.max_gap is not None and not largest <= arguments.max_gap:  # a NaN exceeds any limit
        print(f"nvfp4: the largest gap, {largest:.3g}, exceeds --max-gap {arguments.max_gap:g}", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status: 1 if a check fails, 2 for a reported error, 130 if interrupted."""
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (SettingError, SyncError) as error:
        print("nvfp4: error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("nvfp4: interrupted", file=sys.stderr)
        return 130
