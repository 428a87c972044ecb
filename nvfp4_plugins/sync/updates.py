"""What arrives at an engine's own update endpoints, from any trainer: our packed stream, or a checkpoint's tensors."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from ..errors import SettingError, SyncError
from ..ranks import Ranks
from . import wire
from .checkpoint import CheckpointLoader
from .receiver import Receiver


class Updates:
    """Every rank makes the same calls, and raises if any of them fails."""

    def __init__(self, receiver: Receiver, make_loader: Callable[[], CheckpointLoader], ranks: Ranks) -> None:
        self.receiver, self._make_loader, self._ranks = receiver, make_loader, ranks
        self._loader: CheckpointLoader | None = None
        self._open = self._packed = False
        self._failure: str | None = None

    def restart(self) -> None:
        """Forgets an update that was cut short. The weights count as broken until a whole one arrives."""
        self._packed, self._failure = False, None
        self.receiver.restart()
        if self._loader:
            self._loader.restart()

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """A packed stream finishes itself, with its last tensor."""
        remaining = iter(tensors)
        first = list(itertools.islice(remaining, 1))
        if first and first[0][0] == wire.HEADER:
            self.restart()
            self._packed = True
        self._open, self.receiver.version = True, None
        load = self._load_packed if self._packed else self._plain().load
        if error := self._error_of(lambda: load(itertools.chain(first, remaining))):
            earlier = self._failure
            self.restart()
            self._failure, self.receiver.version = earlier or error, None
            raise SyncError(error)
        self._open = self.receiver.version is None

    def _load_packed(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        def noting_the_end() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in tensors:
                self._packed &= name != wire.CHECKSUMS
                yield name, tensor

        self.receiver.receive(stream := noting_the_end())
        collections.deque(stream, 0)  # after an error the receiver reads no further
        if not self._packed:
            self.receiver.finish()

    def finish(self) -> None:
        """Raises unless the sampler holds one whole set of weights."""
        if self._packed:
            raise SyncError(f"the sync lacks {wire.CHECKSUMS}, its last tensor")
        if self._open and (error := self._error_of(self._plain().finish)):
            raise SyncError(f"{self._failure}; since then, {error}" if self._failure else error)
        self._open, self._failure = False, None

    def _plain(self) -> CheckpointLoader:
        self._loader = self._loader or self._make_loader()
        return self._loader

    def _error_of(self, step: Callable[[], None]) -> str | None:
        """On any rank."""
        error = None
        try:
            step()
        except (SettingError, SyncError) as raised:
            error = str(raised)
        return self._ranks.first(error)
