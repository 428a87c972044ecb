"""Connects the receiver to an engine's own update endpoints, where all ranks must report the same result."""

from collections.abc import Iterable

from torch import Tensor

from ..errors import SyncError
from ..ranks import Ranks
from .receiver import Receiver


class Updates:
    """Runs weight updates collectively: every rank makes the same calls, and all raise if one of them fails."""

    def __init__(self, receiver: Receiver, ranks: Ranks) -> None:
        self.receiver, self._ranks = receiver, ranks
        self.unfinished = False
        """Whether `load` was called since `finish` last succeeded. It is the same on all ranks."""

    def restart(self) -> None:
        """Forgets an update that was cut short."""
        self.receiver.restart()

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Replaces a model's `load_weights`. A packed stream is finished, and its errors raised, only when it ends."""
        self.unfinished = True
        self.receiver.receive(tensors)
        if self.receiver.stream_ended:
            self.finish()
        elif not self.receiver.inside_stream and (error := self._ranks.first_text(self.receiver.error)):
            self.receiver.fail(error)
            raise SyncError(error)

    def finish(self) -> None:
        """Raises `SyncError` unless every rank holds one complete set of weights."""
        own = self.receiver.problem()
        if problem := self._ranks.first_text(own):
            if own is None:
                self.receiver.fail(problem)
            raise SyncError(problem)
        self.unfinished = False
