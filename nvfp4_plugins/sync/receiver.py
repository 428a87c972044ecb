"""The sampler's side of a weight sync. It loads a packed stream, a checkpoint or an export, and checks the result."""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..errors import SettingError, SyncError
from . import wire
from .checkpoint import ExportReader, is_from_files, read_checkpoint
from .mtp import MtpWriter
from .stream import StreamReader
from .writer import Incomplete, Writer


class Receiver:
    """One rank's receiver. From an update's first tensor until `finish` succeeds, the sampler must not answer."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._unfinished = False
        self._failure: str | None = None
        self.version: int | None = None
        """The version of the packed stream that the sampler holds, or None if its weights came from anything else."""
        self.restart()

    def restart(self) -> None:
        """Discards an interrupted update. If one had begun, the weights stay invalid until a complete one arrives."""
        self._writer.restart()
        self._stream: StreamReader | None = None
        self._export = ExportReader(self._writer)
        # Kept as text, because an exception's frames would hold views of the transport's buffer and keep it open.
        self.error: str | None = None
        """The first error of the update in progress."""
        self.inside_stream = False
        """Whether a packed stream's header has arrived, and not yet its checksums."""

    def attach_mtp(self, writer: MtpWriter) -> None:
        """Makes every update that has a multi-token prediction layer load it through this writer."""
        self._writer.mtp = writer
        self.restart()

    @property
    def stream_ended(self) -> bool:
        """Whether a packed stream has arrived up to its checksums, and awaits `finish`."""
        return self._stream is not None and not self.inside_stream

    @torch.no_grad()
    def receive(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Loads any part of an update. Errors are held until `finish`, or the sender would wait forever for a reply."""
        self._unfinished, self.version = True, None
        try:
            for name, tensor in tensors:
                self._choose_reader(name)
                self._unless_failed(self._read, name, tensor)
        finally:
            self._unless_failed(self._writer.flush)

    def _choose_reader(self, name: str) -> None:
        if name == wire.HEADER:
            self.restart()
            self._stream, self.inside_stream, self._failure = StreamReader(self._writer), True, None
        elif name == wire.CHECKSUMS:
            self.inside_stream = False
        elif self.inside_stream and is_from_files(name):
            self._stream, self.inside_stream = None, False

    def _read(self, name: str, tensor: Tensor) -> None:
        if self._stream:
            self._stream.read(name, tensor)
        elif name == wire.CHECKSUMS or wire.Piece.parse(name):
            raise SyncError(f"the sync lacks {wire.HEADER}, its first tensor")
        elif not self._export.read(name, tensor):
            read_checkpoint(self._writer, name, tensor)

    def _unless_failed(self, step: Callable[..., None], *arguments: Any) -> None:
        if self.error is not None:
            return
        try:
            return step(*arguments)
        except (SettingError, SyncError) as error:
            self.error = str(error)
        except Exception:
            self.error = f"the sampler failed to load the weights:\n{traceback.format_exc()}"
        self._writer.restart()

    def finish(self) -> None:
        """Ends an update, or raises `SyncError` if it is bad or incomplete. Missing tensors can still follow."""
        if not self._unfinished:
            return
        try:
            self._check()
        except Incomplete as error:
            if self.stream_ended:  # nothing can follow it
                self.fail(str(error))
                raise
            raise SyncError(f"{self._failure}; since then, {error}" if self._failure else str(error)) from None
        except SyncError as error:
            self.fail(str(error))
            raise
        self._unfinished, self._failure, self.version = False, None, self._stream.version if self._stream else None
        self.restart()

    def _check(self) -> None:
        if self.error is not None:
            raise SyncError(self.error)
        if self.inside_stream:
            raise Incomplete(f"the sync lacks {wire.CHECKSUMS}, its last tensor")
        if self._stream:
            self._stream.check()
        self._writer.check(self._stream is not None and self._stream.own_experts_only)
        self._export.check()

    def fail(self, error: str) -> None:
        """Discards the update. `finish` reports this error until a complete update has arrived."""
        self._unfinished, self._failure, self.version = True, self._failure or error, None
        self.restart()

    def problem(self) -> str | None:
        """Returns why the sampler must not answer requests, or None if it may.

        This also finishes a pending update, as most engines have no call that ends one.
        """
        try:
            self.finish()
        except SyncError as error:
            return str(error)
        return None

    def require(self, version: int) -> None:
        """Raises `SyncError` unless the sampler holds this weight version."""
        require_version(self.version, version)


def require_version(held: int | None, version: int) -> None:
    """Raises `SyncError` unless the sampler's weight version, `held`, is the learner's `version`."""
    if held != version:
        raise SyncError(f"a sync was skipped: the sampler holds weight version {held}, not {version}")
