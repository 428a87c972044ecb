"""Finds the checkpoint that a launch resumes. vLLM loads this in every process, so it imports nothing heavy."""

import argparse
import contextlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import SettingError
from ..exits import refuse_launch

MAIN = "openrlhf.cli.train_ppo_ray"


def resumed_folder(settings: Mapping[str, Any]) -> Path | None:
    """Returns the folder of the actor's checkpoint that OpenRLHF will load, if any."""
    name = "latest_universal" if settings["ds.use_universal_ckpt"] else "latest"
    latest = Path(settings["ckpt.path"], "_actor", name)
    if not (settings["ckpt.load_enable"] and latest.exists()):
        return None
    # A universal checkpoint is converted from the one beside it.
    return latest.parent / latest.read_text().strip().removesuffix("_uni").removesuffix("_universal")


def saved_folder(ckpt: Any, tag: str) -> Path | None:
    """Returns the folder in which OpenRLHF saves the actor under `tag`, or None if its `--ckpt.*` save nothing."""
    if not ckpt.disable_ds:
        return Path(ckpt.path, "_actor", tag)
    return Path(ckpt.path, f"{tag}_hf") if ckpt.save_hf else None


def check_without_flag() -> None:
    """Ends a plain `train_ppo_ray` that would resume an NVFP4 run in BF16.

    OpenRLHF has no entry points, but its driver imports vLLM, which calls its platform plugins. This function is
    registered as one of those, and returns no platform.
    """
    program = sys.argv[0]
    # Under `nvfp4 run openrlhf` the program is the same, but Python was not started with it.
    if not program.endswith("train_ppo_ray.py") or {MAIN, f"-m{MAIN}", program}.isdisjoint(sys.orig_argv):
        return
    # If we cannot read the arguments or a folder, OpenRLHF will report that itself.
    with contextlib.suppress(Exception):
        from ...plugins.resume import announce_start_without_flag, check_resume_without_flag

        settings = read_arguments(sys.argv[1:])
        if settings["plugin"]:
            return
        try:
            if folder := resumed_folder(settings):
                check_resume_without_flag(folder / "config.json")
        except SettingError as error:
            refuse_launch(error)
        announce_start_without_flag(Path(settings["actor.model_name_or_path"], "config.json"))


def read_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Parses the few arguments that say where the weights come from, as OpenRLHF's own parser does not exist yet."""
    parser = _Parser(add_help=False)
    parser.add_argument("--plugin")
    parser.add_argument("--actor.model_name_or_path")
    parser.add_argument("--ckpt.path", default="./ckpt/checkpoints_ppo_ray")
    parser.add_argument("--ckpt.load_enable", action="store_true")
    parser.add_argument("--ds.use_universal_ckpt", action="store_true")
    return vars(parser.parse_known_args(arguments)[0])


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise ValueError(message)
