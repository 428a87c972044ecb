"""Arguments and output files that the commands share."""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from .errors import SettingError, unknown
from .plugins.manager import parse_options
from .spec import OPTIONS, ExecutionSpec

PROMPTS_HELP = ".parquet, .jsonl, .json or .txt (default: built-in prompts)"


def local_path(text: str) -> Path:
    """Converts an argument to a path and expands `~`, which the shell leaves alone in `--json=~/report.json`."""
    return Path(os.path.expanduser(text))


def within(kind: type, low: float, high: float) -> Callable[[str], Any]:
    """Returns an argparse type that accepts a number of type `kind` from `low` to `high`, inclusive."""

    def parse(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low:g} and {high:g}")
        return value

    parse.__name__ = kind.__name__  # argparse shows it when `kind` refuses the text
    return parse


def read_spec(pairs: Iterable[str], base: ExecutionSpec | None = None) -> ExecutionSpec:
    """Builds a spec from the KEY=VALUE pairs of `--nvfp4`. Raises SettingError for an unknown key or a bad value."""
    options = parse_options("--nvfp4", pairs)
    for key in options.keys() - set(OPTIONS):
        raise unknown("--nvfp4 key", key, OPTIONS)
    return ExecutionSpec.from_options(options, base)


def spec_files(pairs: Iterable[str]) -> list[Path]:
    """The files that the values of `--nvfp4` name."""
    return [local_path(pair.removeprefix("spec=")) for pair in pairs if pair.startswith("spec=")]


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Raises SettingError if an output file cannot be written, or would overwrite an input or another output.

    `outputs` maps each option to its file. Commands call this first, so that a bad path wastes no work.
    """
    taken = {_identity(path): f"the input {path}" for path in inputs if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        if other := taken.get(_identity(path)):
            raise SettingError(f"{flag} {path} would overwrite {other}: name different files")
        taken[_identity(path)] = f"the file of {flag}"
        if os.path.exists(path):
            writable = not os.path.isdir(path) and os.access(path, os.W_OK)
        else:
            folder = os.path.dirname(os.path.realpath(path))
            writable = os.path.isdir(folder) and os.access(folder, os.W_OK)
        if not writable:
            raise SettingError(f"cannot write {path}: name a file in a folder that exists and that you may write to")


def _identity(path: Path) -> object:
    """Returns a key that is equal for all names of one file, including symbolic and hard links."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return os.path.realpath(path)


def write_output(path: Path, text: str) -> None:
    """Writes a report as UTF-8, escaping undecodable bytes in file names. Raises SettingError if the write fails."""
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise SettingError(f"cannot write {path}: {error.strerror}") from None
