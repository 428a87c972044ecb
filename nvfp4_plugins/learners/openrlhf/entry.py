"""The two ways into OpenRLHF's `train_ppo_ray`, whose parser exists only while it runs as a program."""

import argparse
import runpy
import sys
from collections.abc import Sequence
from typing import Any

from ...errors import SettingError
from ...patch_points import wraps
from ...patching import installed_release
from ...plugins.manager import Requests, split_command_line
from ..exits import refuse_launch
from . import patch_points
from .checkpoints import MAIN


def parse_args(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parses the command line and configures the plugins. The patched program calls this when given `--plugin`."""
    try:
        requests, rest = split_command_line(sys.argv[1:])
        return _configured(parser.parse_args(rest), requests, rest)
    except SettingError as error:
        refuse_launch(error)


def run(arguments: Sequence[str]) -> None:
    """Implements `nvfp4 run openrlhf`, which needs no patch. Without `--plugin` it implies `--plugin nvfp4`."""
    if installed_release("openrlhf") is None:
        raise SettingError(f"openrlhf is not installed: pip install openrlhf=={patch_points.RELEASES[-1]}")
    named = any(argument.partition("=")[0] == "--plugin" for argument in arguments)
    requests, rest = split_command_line([*([] if named else ["--plugin=nvfp4"]), *arguments])
    from openrlhf.utils import config

    @wraps(config, "hierarchize")
    def configure(hierarchize: Any, parsed: argparse.Namespace) -> Any:
        return hierarchize(_configured(parsed, requests, rest))

    sys.argv[1:] = rest
    runpy.run_module(MAIN, run_name="__main__", alter_sys=True)


def _configured(parsed: argparse.Namespace, requests: Requests, given: Sequence[str]) -> argparse.Namespace:
    from .driver import configure

    configure(vars(parsed), requests, given)
    return parsed
