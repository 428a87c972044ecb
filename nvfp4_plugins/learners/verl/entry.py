"""The `verl.plugins` entry point. `import verl` runs this in every process, before Hydra reads the command line.

verl swallows any Exception from here, so failures leave as SystemExit.
"""

import functools
import sys
from typing import Any

from ...errors import SettingError
from ...plugins.manager import Requests, installed, split_command_line

MAIN = "verl.trainer.main_ppo"


def _runs_main_ppo() -> bool:
    # While Python looks for the module of `-m`, and so imports verl, argv[0] is "-m".
    as_module = sys.argv[0] == "-m" and not {MAIN, f"-m{MAIN}"}.isdisjoint(sys.orig_argv)
    return as_module or sys.argv[0].endswith("verl/trainer/main_ppo.py")


def _attach(requests: Requests, overrides: list[str]) -> None:
    import verl.utils.config

    validate = verl.utils.config.validate_config

    @functools.wraps(validate)
    def configure_and_validate(config: Any, *arguments: Any, **keywords: Any) -> None:
        from .driver import configure

        try:
            configure(config, requests, overrides)
        except SettingError as error:
            sys.exit(f"nvfp4: error: {error}")
        validate(config, *arguments, **keywords)

    verl.utils.config.validate_config = configure_and_validate


def _claim_flags() -> None:
    if not any(argument.startswith("--") for argument in sys.argv[1:]):
        return
    if _runs_main_ppo():
        requests, sys.argv[1:] = split_command_line(sys.argv[1:])
        if requests:
            _attach(requests, sys.argv[1:])
    elif any(part.startswith("verl.") for part in sys.orig_argv):
        # Another of verl's programs. Those of others may have a --plugin of their own.
        for name in installed():
            if f"--plugin={name}" in sys.argv or ("--plugin", name) in zip(sys.argv, sys.argv[1:]):
                raise SettingError(f"--plugin {name} works with `python -m {MAIN}` only")


try:
    _claim_flags()
except Exception as error:
    sys.exit(f"nvfp4: error: {error}")
