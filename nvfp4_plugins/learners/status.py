"""The counters that a trainer fetches from its actor after each sync."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

import torch

from .. import log
from ..errors import SyncError
from ..plugins.hookspecs import Step


@dataclasses.dataclass
class RatioCost:
    """The cost of one rank's ratio passes since the last sync."""

    seconds: float = 0.0
    scored: int = 0
    """The number of sequences that the ratio passes scored."""
    trained: int = 0
    """The number of sequences that the updates trained on."""

    @contextlib.contextmanager
    def measure(self, sequences: int) -> Iterator[None]:
        """Times a ratio pass over this many sequences. It synchronizes the GPU before and after."""
        start = _clock()
        yield
        self.seconds, self.scored = self.seconds + _clock() - start, self.scored + sequences


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclasses.dataclass
class Status:
    """An actor's record of its last export, and of its updates since the trainer last asked."""

    exports: int = 0
    sync_bytes: int = 0
    export_statistics: dict[str, float] = dataclasses.field(default_factory=dict)
    clipped_shares: list[float] = dataclasses.field(default_factory=list)
    ratio_cost: RatioCost = dataclasses.field(default_factory=RatioCost)

    def take(self) -> "Status":
        """Returns a copy for the trainer, and resets the counters of the updates."""
        taken = dataclasses.replace(self)
        self.clipped_shares, self.ratio_cost = [], RatioCost()
        return taken

    def since(self, exports: int, step: int, seconds: float) -> Step:
        """Returns the step's measurements. Raises `SyncError` if the actor's count of exports is still `exports`."""
        if self.exports == exports:
            raise SyncError(f"a sync was skipped: the learner sent no weights after step {step}")
        if not exports and (checksum := self.export_statistics.get("checksum")) is not None:
            log.say(f"first sync: {self.sync_bytes / 2**20:,.1f} MiB, checksum {checksum}")
        cost = self.ratio_cost
        passes = cost.scored / max(cost.trained, 1)
        return Step(self.sync_bytes, seconds, self.export_statistics, self.clipped_shares, passes, cost.seconds)
