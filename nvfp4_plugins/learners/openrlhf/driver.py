"""Runs the plugins' driver hooks on OpenRLHF's parsed arguments, and changes those as they ask."""

from collections.abc import Sequence
from typing import Any

from ... import log
from ...errors import SettingError
from ...patch_points import require_patch_points
from ...plugins.manager import Plugins, Requests, set_up_process
from . import patch_points
from .job import Job
from .launch import read_launch

CORRECTION = "algo.advantage.is_correction"


def configure(settings: dict[str, Any], requests: Requests, given: Sequence[str]) -> None:
    """Configures the plugins, changes `settings` in place and replaces OpenRLHF's vLLM actor.

    `given` is the command line, which shows what the user chose. Raises `SettingError` to refuse the launch.
    """
    plugins = Plugins.requested(requests)
    set_up_process(plugins.setup)
    plugins.configure(read_launch(settings), requests)
    require_patch_points("openrlhf", patch_points.RELEASES, patch_points.every())
    for key, value in _correction_changes(settings, plugins, given).items():
        if settings[key] != value:
            log.say(f"set --{key}={value} (was {settings[key]})")
            settings[key] = value
    settings["plugins"] = Job(plugins.settings)

    from .engine import replace_engine

    replace_engine(plugins)


def _correction_changes(settings: dict[str, Any], plugins: Plugins, given: Sequence[str]) -> dict[str, Any]:
    def chosen(name: str) -> bool:
        """Returns whether the user gave this flag. argparse accepts any unambiguous prefix of one."""
        flags = (argument.partition("=")[0] for argument in given if argument.startswith("--"))
        return any(f"--{CORRECTION}_{name}".startswith(flag) for flag in flags)

    if not (correction := plugins.single("correction")):
        return {}
    if chosen("level") or chosen("gating"):
        own = {name: settings[f"{CORRECTION}_{name}"] for name in ("level", "mode", "gating", "threshold")}
        log.say(f"keeping your --{CORRECTION}_*: {own}")
        return {}
    if settings["actor.policy_loss_type"] == "gspo":
        # With any level, OpenRLHF's GSPO applies no weight, and takes its ratio against the sampler instead.
        log.say(
            f"adding no correction, as GSPO would clip the gap as a policy change. --{CORRECTION}_level asks for it"
        )
        return {}
    if correction.level == "sequence" and not chosen("mode"):
        raise SettingError(f"OpenRLHF cannot truncate a sequence's importance weight: choose a --{CORRECTION}_level")
    # OpenRLHF's defaults would mask the tokens outside a range. A single threshold is an upper bound.
    level = {"token": "token", "sequence": "seq"}[correction.level]
    ours = {"level": level, "mode": "clip", "threshold": [correction.threshold]}
    return {f"{CORRECTION}_{name}": value for name, value in ours.items() if not chosen(name)}
