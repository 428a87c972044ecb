"""The `verl.plugins` entry point. `import verl` runs this in every process, before Hydra reads the command line.

verl swallows any Exception from here, so failures are raised as SystemExit.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import verl.utils.config
from verl.utils.config import validate_config as _validate

from ...errors import SettingError
from ...plugins.manager import Requests, installed, split_command_line
from ..exits import refuse_launch
from .job import set_up_worker

MAIN = "verl.trainer.main_ppo"


def main(config: Any = None, flags: Sequence[str] = ()) -> None:
    """Runs `main_ppo.main(config)` with plugins, for a script of the user's own.

    `flags`, such as `["--plugin", "nvfp4"]`, are added to those on the command line.
    """
    import ray
    from verl.trainer import main_ppo

    try:
        requests, overrides = split_command_line([*flags, *sys.argv[1:]])
        if requests and ray.is_initialized():
            raise SettingError("Ray is running, so its workers would not get the plugins: let verl call ray.init")
        if requests and main_ppo.TaskRunnerV1.__ray_actor_class__.__module__ != MAIN:
            raise SettingError("main_ppo.TaskRunnerV1 was replaced, and the plugins need their own: leave it as it is")
    except SettingError as error:
        refuse_launch(error)
    before = sys.argv, main_ppo.validate_config, main_ppo.TaskRunnerV1
    sys.argv = [sys.argv[0], *overrides]
    if requests:
        main_ppo.validate_config = _with_plugins(requests, overrides, lambda: main_ppo)
    try:
        main_ppo.main(config)
    finally:
        sys.argv, main_ppo.validate_config, main_ppo.TaskRunnerV1 = before


def _with_plugins(requests: Requests, overrides: list[str], program: Callable[[], ModuleType]) -> Callable[..., None]:
    """Returns a `validate_config` that first applies the plugins. `program` returns the module whose `main` runs."""

    @functools.wraps(_validate)
    def configure_and_validate(config: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            from .driver import configure  # this import refuses a library that is too old

            configure(config, requests, overrides)
        except SettingError as error:
            refuse_launch(error)
        from .trainer import TaskRunner

        vars(program())["TaskRunnerV1"] = TaskRunner
        _validate(config, *arguments, **keywords)

    return configure_and_validate


@functools.wraps(_validate)
def _without_plugins(config: Any, *arguments: Any, **keywords: Any) -> None:
    # verl reports a config or folder that we cannot read. Our check must not stop a launch without plugins.
    with contextlib.suppress(Exception):
        from .checkpoints import check_without_flag

        try:
            check_without_flag(config)
        except SettingError as error:
            refuse_launch(error)
    _validate(config, *arguments, **keywords)


def _runs_main_ppo() -> bool:
    # While Python looks for the module of `-m`, and so imports verl, argv[0] is "-m".
    as_module = sys.argv[0] == "-m" and not {MAIN, f"-m{MAIN}"}.isdisjoint(sys.orig_argv)
    return as_module or sys.argv[0].endswith("verl/trainer/main_ppo.py")


def _claim_flags() -> Requests:
    if not any(argument.startswith("--") for argument in sys.argv[1:]):
        return {}
    if _runs_main_ppo():
        requests, sys.argv[1:] = split_command_line(sys.argv[1:])
        return requests
    if any(part.startswith("verl.") for part in sys.orig_argv):
        # This is another of verl's programs. Programs outside verl may have a --plugin of their own.
        for name in installed():
            if f"--plugin={name}" in sys.argv or ("--plugin", name) in zip(sys.argv, sys.argv[1:]):
                raise SettingError(f"--plugin {name} works with `python -m {MAIN}` only")
    return {}


def _attach() -> None:
    requests = _claim_flags()
    set_up_worker()
    verl.utils.config.validate_config = (
        _with_plugins(requests, sys.argv[1:], lambda: sys.modules["__main__"]) if requests else _without_plugins
    )


try:
    _attach()
except Exception as error:
    refuse_launch(error)
