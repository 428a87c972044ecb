"""How a job's plugins reach its Ray workers: through the runtime environment in the job's own config."""

import dataclasses
import functools
import json
import os
from typing import Any

from ...errors import SettingError
from ...plugins.manager import Plugins

VARIABLE = "NVFP4_PLUGINS_JOB"
VENDOR = "nvfp4_plugins"
"""verl prefers the engine that is registered under `VERL_ENGINE_VENDOR`."""


@dataclasses.dataclass(frozen=True)
class Job:
    plugins: Plugins
    bucket_bytes: int

    def environment(self) -> dict[str, str]:
        text = json.dumps({"plugins": self.plugins.settings, "bucket_bytes": self.bucket_bytes})
        return {VARIABLE: text, "VERL_ENGINE_VENDOR": VENDOR}


@functools.cache
def current_job() -> Job:
    if VARIABLE not in os.environ:
        raise SettingError("this Ray worker did not get the job's runtime environment: let verl call ray.init itself")
    data: dict[str, Any] = json.loads(os.environ[VARIABLE])
    return Job(Plugins(data["plugins"]), data["bucket_bytes"])
