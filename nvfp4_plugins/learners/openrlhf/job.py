"""Carries a job's plugins to its Ray workers inside OpenRLHF's arguments, which every worker receives."""

import functools
from collections.abc import Mapping
from typing import Any

from ...plugins.manager import Plugins, set_up_process


class Job:
    """Attaches the hooks when it is unpickled, so a node without this package fails instead of training in BF16."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.plugins = Plugins(settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.plugins.settings,)

    def __repr__(self) -> str:
        return repr(self.plugins.settings)


def _arrive(settings: Mapping[str, Any]) -> Job:
    _attach()
    job = Job(settings)
    set_up_process(job.plugins.setup)
    return job


@functools.cache
def _attach() -> None:
    from . import learner, trainer

    learner.attach()
    trainer.attach()
