"""Keeps a resumed run on the spec that its checkpoint records, whether or not `--plugin nvfp4` is given."""

import json
import os
from pathlib import Path
from typing import Any

from .. import log, record
from ..errors import SettingError
from ..spec import ExecutionSpec

RESUME_IN_BF16 = "NVFP4_PLUGINS_RESUME_IN_BF16"
"""With this variable at 1, a launch without the flag may resume a checkpoint that was trained with it."""


def resume_conflict(config_file: Path, spec: ExecutionSpec) -> str | None:
    """Describes how the checkpoint with this `config.json` differs from `spec`. Returns None if it does not."""
    try:
        saved = json.loads(config_file.read_bytes()).get(record.KEY)
    except (OSError, ValueError) as error:
        return f"its record cannot be read ({error})"
    if saved is None:
        return "it was trained without the plugin"
    differences = record.read_record(saved).differences(spec)
    return f"it has {differences} now" if differences else None


def recorded_policy(config_file: Path) -> str | None:
    """Describes the spec that a `config.json` records. Returns None if it has none or cannot be read."""
    try:
        saved: Any = json.loads(config_file.read_bytes())[record.KEY]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    try:
        return None if saved is None else record.read_record(saved).describe()
    except SettingError:
        return "a spec that this release cannot read"


def check_resume_without_flag(config_file: Path) -> None:
    """Raises `SettingError` if this `config.json` records a spec, unless the user has asked to resume in BF16."""
    if policy := recorded_policy(config_file):
        found = f"{config_file} records {policy}"
        if os.environ.get(RESUME_IN_BF16) != "1":
            raise SettingError(
                f"{found}. This launch would resume it in BF16: add --plugin nvfp4, or set {RESUME_IN_BF16}=1"
            )
        log.warn(f"{found}. Resuming it in BF16, as {RESUME_IN_BF16}=1", stderr=False)


def announce_start_without_flag(config_file: Path) -> bool:
    """Warns if the starting model records a spec but will train in BF16. Returns whether it records one."""
    if policy := recorded_policy(config_file):
        log.warn(f"{config_file} records {policy}. Without --plugin nvfp4 it trains in BF16", stderr=False)
    return bool(policy)
