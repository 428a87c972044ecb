"""The command line of `nvfp4 export` and `nvfp4 dequantize`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import record
from ..arguments import PROMPTS_HELP, local_path, read_spec, within
from ..errors import SettingError
from ..spec import ExecutionSpec

SEQUENCES, TOKENS, MAX_BATCH = 64, 512, 1 << 18


def register(commands: Any) -> None:
    """Adds `export` and `dequantize` to the subparsers of the `nvfp4` command."""
    export = commands.add_parser("export", help="write a checkpoint with packed experts", allow_abbrev=False)
    export.set_defaults(run=_run)
    add = export.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a model's folder or hub name, or verl's global_step_N")
    add("out", type=local_path, metavar="OUT", help="a new or empty folder")
    formats = "plugin is exact, for engines with this package; modelopt is for stock engines (default: plugin)"
    add("--format", choices=("plugin", "modelopt"), default="plugin", help=formats)
    add("--nvfp4", action="append", default=[], metavar="KEY=VALUE", help="changes the checkpoint's spec")
    add = export.add_argument_group("calibration and measurement, for --format modelopt").add_argument
    add("--prompts", type=local_path, metavar="FILE", help=PROMPTS_HELP)
    add("--sequences", type=within(int, 2, 4096), metavar="N", help=f"prompts to read (default: {SEQUENCES})")
    add("--tokens", type=within(int, 1, 32768), metavar="N", help=f"longer prompts are cut (default: {TOKENS})")

    text = "write BF16 master weights from a checkpoint in block FP8, MXFP4 or INT4"
    dequantize = commands.add_parser("dequantize", help=text, description=text, allow_abbrev=False)
    dequantize.set_defaults(run=_dequantize)
    dequantize.add_argument("checkpoint", metavar="CHECKPOINT", help="a model's folder or hub name")
    dequantize.add_argument("out", type=local_path, metavar="OUT", help="a new or empty folder")


def _choose_spec(config: Any, options: list[str]) -> ExecutionSpec:
    """Applies `--nvfp4` to the checkpoint's spec, and prints the result and whether it is the trained one."""
    from ..models.alignment import resolve_alignment

    recorded = record.recorded_spec(config)
    spec = read_spec(options, recorded)
    if not spec.quantized:
        raise SettingError("weight_scale=none leaves nothing to pack: serve the checkpoint itself")
    if spec.alignment == "strict" or spec.kv_cache == "int8":
        resolve_alignment(spec, config)  # raises if no engine could serve this spec
    if recorded is None:
        origin = f"{'from --nvfp4' if options else 'the default'}, as the checkpoint records no NVFP4 training"
    else:
        origin = "as trained" if spec == recorded else f"NOT as trained ({spec.differences(recorded)})"
    print(f"nvfp4: {spec.describe()}", f"nvfp4: spec {spec.fingerprint}, {origin}", sep="\n", flush=True)
    return spec


def _run(arguments: argparse.Namespace) -> int:
    for name in ("prompts", "sequences", "tokens"):
        if arguments.format != "modelopt" and getattr(arguments, name) is not None:
            raise SettingError(f"--{name} is for --format modelopt: the plugin's format needs no calibration")
    sequences, tokens = arguments.sequences or SEQUENCES, arguments.tokens or TOKENS
    if sequences * tokens > MAX_BATCH:
        raise SettingError(f"--sequences times --tokens ({sequences} x {tokens}) exceeds {MAX_BATCH:,}: lower one")

    from . import modelopt, packed
    from .destination import check_destination, staged
    from .source import open_source
    from .weights import Weights

    out = check_destination(arguments.out, arguments.checkpoint)
    with _reading(arguments.checkpoint):
        source = open_source(arguments.checkpoint)
        check_destination(out, source.folder)  # a hub name's folder is known only now
        weights = Weights(source, _choose_spec(source.config, arguments.nvfp4))
    with staged(out) as folder:
        if arguments.format == "plugin":
            summary = packed.write(weights, folder)
        else:
            summary = modelopt.write(weights, folder, arguments.prompts, sequences, tokens)
    return _report(out, summary)


def _dequantize(arguments: argparse.Namespace) -> int:
    from .destination import check_destination, staged
    from .masters import Masters

    out = check_destination(arguments.out, arguments.checkpoint)
    with _reading(arguments.checkpoint):
        masters = Masters(arguments.checkpoint)
    check_destination(out, masters.folder)
    print(f"nvfp4: decoding {masters.description}", flush=True)
    with staged(out) as folder:
        summary = masters.write(folder)
    return _report(out, summary)


@contextmanager
def _reading(checkpoint: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingError(f"cannot read {checkpoint}: {error}") from None


def _report(out: Path, summary: list[str]) -> int:
    size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    print(f"nvfp4: wrote {out}, {size / 2**20:,.1f} MiB of weights", *summary, sep="\n")
    return 0
