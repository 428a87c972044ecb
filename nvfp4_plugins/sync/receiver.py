"""The sampler's side of a sync."""

import dataclasses
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..errors import SyncError
from ..ops.backend import FP4_CORES, describe
from ..ops.checksum import checksum
from ..spec import ExecutionSpec
from . import wire
from .store import ExpertStore

Tensors = list[tuple[str, Tensor]]


@dataclasses.dataclass
class _Round:
    """What has arrived of one sync."""

    header: dict[str, Any] | None = None
    expected: dict[str, int] | None = None
    sums: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    pieces: list[wire.Piece] = dataclasses.field(default_factory=list)
    written: set[str] = dataclasses.field(default_factory=set)
    error: str | None = None
    """As text: an exception's frames would keep views of the transport's buffer, which then cannot close."""


class Receiver:
    """Writes a stream in place, in any order and grouping, and keeps no view of what it is given."""

    def __init__(
        self,
        spec: ExecutionSpec,
        stores: Iterable[ExpertStore],
        load_dense: Callable[[Tensors], set[str]],
        dense_parameters: set[str],
        device: torch.device,
    ) -> None:
        """`load_dense` is the engine's loader. It returns which of `dense_parameters` it wrote."""
        self._spec, self._device = spec, device
        self._stores = {store.layer: store for store in stores}
        self._load_dense, self._dense_parameters = load_dense, dense_parameters
        self._accepted: set[str] = set()
        self._round = _Round()
        self.version: int | None = None
        """Of the weights that the sampler holds. None before the first sync and after a failed one."""

    def restart(self) -> None:
        """Forgets a sync that was cut short."""
        self._round = _Round()

    @torch.no_grad()
    def receive(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Errors wait for `finish`: a sender that gets no answer to a bucket would wait for ever."""
        self.version = None
        if self._round.error is None:
            try:
                self._receive(tensors)
            except SyncError as error:
                self._round.error = str(error)
            except Exception:
                self._round.error = f"the sampler failed to load the sync:\n{traceback.format_exc()}"

    def _receive(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        state, dense = self._round, []
        for name, tensor in tensors:
            if name in state.sums or {wire.HEADER: state.header, wire.CHECKSUMS: state.expected}.get(name):
                raise SyncError(f"{name} arrived twice")
            if name == wire.HEADER:
                state.header = wire.decode(tensor)
                self._shake_hands(state.header)
            elif name == wire.CHECKSUMS:
                state.expected = wire.decode(tensor)
            elif piece := wire.Piece.parse(name):
                state.sums[name] = checksum(self._write(piece, tensor))
                state.pieces.append(piece)
            else:
                state.sums[name] = checksum(tensor).to(self._device)
                if name in self._accepted:
                    dense.append((name, tensor))
                else:
                    state.written |= self._load_new(name, tensor)
        if dense:
            state.written |= self._load_dense(dense)

    def _load_new(self, name: str, tensor: Tensor) -> set[str]:
        """Engines skip names that they do not know, so each name is tried alone the first time."""
        try:
            written = self._load_dense([(name, tensor)]) & self._dense_parameters
        except (KeyError, ValueError) as error:
            raise SyncError(f"the sampler does not know the tensor {name}") from error
        if not written:
            raise SyncError(f"the sampler does not know the tensor {name}")
        self._accepted.add(name)
        return written

    def _write(self, piece: wire.Piece, tensor: Tensor) -> Tensor:
        """Keeps this rank's experts. Returns the piece, from the sampler's own memory where that holds all of it."""
        store = self._stores.get(piece.layer)
        if store is None or (part := store.parts().get((piece.projection, piece.part))) is None:
            raise SyncError(f"the sampler does not know the tensor {piece.name}")
        shape = (len(range(store.experts)[piece.first : piece.end]), *part.shape[1:])
        if (shape, part.dtype) != (tensor.shape, tensor.dtype):
            raise SyncError(f"{piece.name} is {tensor.dtype} {tuple(tensor.shape)}, not {part.dtype} {shape}")
        first, end = max(piece.first, store.held.start), min(piece.end, store.held.stop)
        if first < end:
            own = tensor[first - piece.first : end - piece.first]
            if len(written := store.write(piece.projection, piece.part, first - store.held.start, own)) == len(tensor):
                return written
        return tensor.to(self._device)

    def _shake_hands(self, header: dict[str, Any]) -> None:
        if header["format"] != wire.FORMAT_VERSION:
            raise SyncError(f"the learner sends wire format {header['format']}: install one nvfp4-plugins on all nodes")
        if header["fingerprint"] != self._spec.fingerprint:
            differences = ExecutionSpec.from_dict(header["spec"]).differences(self._spec)
            raise SyncError(f"learner and sampler have different fingerprints: {differences}")
        ours = [[index, store.spec.quantized] for index, store in sorted(self._stores.items())]
        if header["layers"] != ours:
            differing = sorted({index for index, _ in set(map(tuple, header["layers"])) ^ set(map(tuple, ours))})
            raise SyncError(f"learner and sampler convert different layer sets: they disagree on layers {differing}")
        facts = describe(self._device, self._spec)
        if (theirs := header["platform"].get(FP4_CORES)) != facts[FP4_CORES]:
            raise SyncError(
                f"{FP4_CORES} are {theirs} in the learner and {facts[FP4_CORES]} in the sampler, "
                "and the two kinds round differently: pass --nvfp4 tensor_cores=16bit"
            )
        for fact, value in facts.items() if self._spec.alignment == "strict" else ():
            if header["platform"].get(fact) != value:
                raise SyncError(
                    f"strict alignment needs the same {fact} on both sides, but the learner has "
                    f"{header['platform'].get(fact)} and the sampler {value}: match them, or use alignment=experts"
                )

    def finish(self) -> None:
        """Raises unless the whole stream arrived intact and rewrote every weight."""
        state, self._round, self.version = self._round, _Round(), None
        if state.error is not None:
            raise SyncError(state.error)
        if state.header is None or state.expected is None:
            raise SyncError(
                f"the sync lacks {wire.CHECKSUMS if state.header else wire.HEADER}: is the plugin's learner on?"
            )
        if missing := sorted(state.expected.keys() - state.sums.keys()):
            raise SyncError(f"the sync lacks {missing[0]} ({len(missing)} tensors in all)")
        for name, value in zip(state.sums, torch.stack(list(state.sums.values())).tolist()):
            if name not in state.expected:
                raise SyncError(f"{name} arrived, but the learner did not send it")
            if value != state.expected[name]:
                raise SyncError(f"{name} has a wrong checksum: the transport changed it")
        self._check_coverage(state)
        self.version = state.header["version"]

    def _check_coverage(self, state: _Round) -> None:
        if missing := sorted(self._dense_parameters - state.written):
            raise SyncError(f"the sync lacks the sampler's {missing[0]} ({len(missing)} tensors in all)")
        covered: dict[tuple[int, str, str], list[int]] = {}
        for piece in sorted(state.pieces):
            covered.setdefault(piece[:3], []).extend(range(piece.first, piece.end))
        for index, store in self._stores.items():
            for projection, part in store.parts():
                if covered.get((index, projection, part)) != list(range(store.experts)):
                    raise SyncError(f"the sync does not hold each expert of layer {index}'s {projection}.{part} once")

    def require(self, version: int) -> None:
        require_version(self.version, version)


def require_version(held: int | None, version: int) -> None:
    if held != version:
        raise SyncError(f"a sync was skipped: the sampler holds weight version {held}, not {version}")
