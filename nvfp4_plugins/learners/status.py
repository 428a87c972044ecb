"""What a trainer asks its actor after each sync."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

import torch

from ..errors import SyncError
from ..plugins.hookspecs import Step


@dataclasses.dataclass
class RatioCost:
    """One rank's ratio passes since the last sync."""

    seconds: float = 0.0
    scored: int = 0
    """The sequences that they scored."""
    trained: int = 0
    """The sequences that the updates trained on."""

    @contextlib.contextmanager
    def measure(self, sequences: int) -> Iterator[None]:
        start = _clock()
        yield
        self.seconds, self.scored = self.seconds + _clock() - start, self.scored + sequences


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclasses.dataclass
class Status:
    exports: int = 0
    sync_bytes: int = 0
    export_statistics: dict[str, float] = dataclasses.field(default_factory=dict)
    clipped_shares: list[float] = dataclasses.field(default_factory=list)
    ratio_cost: RatioCost = dataclasses.field(default_factory=RatioCost)

    def take(self) -> "Status":
        """A copy for the trainer. The counts of the updates then start again."""
        taken = dataclasses.replace(self)
        self.clipped_shares, self.ratio_cost = [], RatioCost()
        return taken

    def since(self, exports: int, step: int, seconds: float) -> Step:
        """Raises unless the actor has exported again since it had done so `exports` times."""
        if self.exports == exports:
            raise SyncError(f"a sync was skipped: the learner sent no weights after step {step}")
        if not exports and (checksum := self.export_statistics.get("checksum")) is not None:
            print(f"nvfp4: first sync: {self.sync_bytes / 2**20:,.1f} MiB, checksum {checksum}", flush=True)
        cost = self.ratio_cost
        passes = cost.scored / max(cost.trained, 1)
        return Step(self.sync_bytes, seconds, self.export_statistics, self.clipped_shares, passes, cost.seconds)
