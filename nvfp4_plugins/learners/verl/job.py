"""Carries a job's plugins to its Ray workers, through the runtime environment in the job's own config."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from typing import Any, Literal

from ...errors import SettingError
from ...plugins.manager import Plugins
from ...truncation import Truncation

VARIABLE = "NVFP4_PLUGINS_JOB"
VENDOR = "nvfp4_plugins"
"""verl prefers the engine that is registered under `VERL_ENGINE_VENDOR`."""


@dataclasses.dataclass(frozen=True)
class Job:
    """The plugins and the driver's decisions, as every worker of a verl job sees them."""

    plugins: Plugins
    bucket_bytes: int
    scoring: Literal["own", "bypassed", "skipped"]
    """Whether the scoring pass before the updates runs, is bypassed by the user's `bypass_mode`, or is skipped by us.

    Without it, the first update's forward pass is compared with the sampler. The trainer still runs it in the steps
    that must compare every token.
    """
    masks_vocabulary: bool
    """Whether the sampler hides the ids that the tokenizer lacks, as verl has vLLM do."""
    replays_routes: bool
    ages: Literal["zero", "tracked", "unknown"] = "zero"
    """What is known of the age of the rollouts' weights. A rollout replayed from a dump may be from another run."""

    @functools.cached_property
    def truncation(self) -> Truncation | None:
        """The truncation that the learner and the sampler share, if any."""
        return self.plugins.single("truncation")

    @property
    def scorer(self) -> Callable[..., Any]:
        """The function that a strict learner calls in place of `ops.strict.score`, to apply the truncation."""
        from ...ops.truncation import scorer  # imported late, as every process that imports verl imports this file

        return scorer(self.truncation)

    def environment(self) -> dict[str, str]:
        """Returns the environment variables from which `current_job` rebuilds this job in a worker."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        text = json.dumps({**fields, "plugins": self.plugins.settings})
        return {VARIABLE: text, "VERL_ENGINE_VENDOR": VENDOR}


@functools.cache
def current_job() -> Job:
    """Returns this process's job. Raises `SettingError` if the process lacks the job's environment variables."""
    if VARIABLE not in os.environ:
        raise SettingError("this Ray worker did not get the job's runtime environment: let verl call ray.init itself")
    data: dict[str, Any] = json.loads(os.environ[VARIABLE])
    return Job(Plugins(data.pop("plugins")), **data)
