"""Carries a job's plugins to its Ray workers, through the runtime environment in the job's own config."""

import dataclasses
import functools
import json
import os
from typing import Any, Literal

from ...errors import SettingError
from ...plugins.hookspecs import Scorer
from ...plugins.manager import Plugins, set_up_process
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
    expert_ranks: int = 1
    """The sampler's expert parallel size if each learner rank feeds exactly one of those ranks, and otherwise 1."""

    @functools.cached_property
    def truncation(self) -> Truncation | None:
        """The truncation that the learner and the sampler share, if any."""
        return self.plugins.single("truncation")

    def scorer(self, role: str) -> Scorer | None:
        """Returns the plugin's scorer for the actor or the reference model, if there is one."""
        return self.plugins.single("scorer", role=role, truncation=self.truncation)

    def environment(self) -> dict[str, str]:
        """Returns the environment variables from which `current_job` rebuilds this job in a worker."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        text = json.dumps({**fields, "plugins": self.plugins.settings, "setup": self.plugins.setup})
        return {VARIABLE: text, "VERL_ENGINE_VENDOR": VENDOR}


def set_up_worker() -> None:
    """Runs the plugins' setup functions, if this process is a worker of a job with plugins. It loads no plugin."""
    if VARIABLE in os.environ:
        set_up_process(json.loads(os.environ[VARIABLE])["setup"])


@functools.cache
def current_job() -> Job:
    """Returns this process's job. Raises `SettingError` if the process lacks the job's environment variables."""
    if VARIABLE not in os.environ:
        raise SettingError("this Ray worker did not get the job's runtime environment: let verl call ray.init itself")
    data: dict[str, Any] = json.loads(os.environ[VARIABLE])
    del data["setup"]
    return Job(Plugins(data.pop("plugins")), **data)
