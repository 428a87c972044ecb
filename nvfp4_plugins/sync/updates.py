"""The receiver behind an engine's own update endpoints, where all ranks must give the same answer."""

from collections.abc import Iterable

from torch import Tensor

from ..errors import SyncError
from ..ranks import Ranks
from .receiver import Receiver


class Updates:
    """Every rank makes the same calls, and raises if any of them fails."""

    def __init__(self, receiver: Receiver, ranks: Ranks) -> None:
        self.receiver, self._ranks = receiver, ranks
        self.unfinished = False
        """Whether `load` was called since `finish` last succeeded. It is the same on all ranks."""

    def restart(self) -> None:
        """Forgets an update that was cut short."""
        self.receiver.restart()

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Stands in for a model's `load_weights`. A packed stream finishes itself, and raises only then."""
        self.unfinished = True
        self.receiver.receive(tensors)
        if self.receiver.stream_ended:
            self.finish()
        elif not self.receiver.inside_stream and (error := self._ranks.first(self.receiver.error)):
            self.receiver.fail(error)
            raise SyncError(error)

    def finish(self) -> None:
        """Raises unless every rank holds one whole set of weights."""
        own = self.receiver.problem()
        if problem := self._ranks.first(own):
            if own is None:
                self.receiver.fail(problem)
            raise SyncError(problem)
        self.unfinished = False
