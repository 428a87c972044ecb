"""Checks the tensors of one update against the manifest, and writes them in place. Every reader goes through this."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..errors import SettingError, SyncError
from ..format import BLOCK, PackedWeight, QuantizedTensor
from ..models.layout import PROJECTIONS, UNTIE
from ..models.unused import FREQUENCIES
from ..ops.checksum import checksum
from ..ops.experts import is_finite
from .arrivals import Arrivals
from .manifest import Manifest
from .store import ExpertStore
from .wire import Piece

if TYPE_CHECKING:
    from .mtp import MtpWriter

Tensors = list[tuple[str, Tensor]]
_UNQUANTIZED = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_META = torch.device("meta")


class Incomplete(SyncError):
    """The update lacks tensors, which can still follow."""


class Writer:
    """Writes an update into an engine's model, and raises `SyncError` for a tensor that does not fit the manifest.

    It synchronizes with the GPU only in `check`, and after `flush` it keeps no view of the tensors that it was given.
    """

    def __init__(
        self,
        manifest: Manifest,
        stores: Iterable[ExpertStore],
        load_dense: Callable[[Tensors], set[str]],
        dense_parameters: set[str],
        device: torch.device,
    ) -> None:
        """`load_dense` is the engine's loader. It returns which of `dense_parameters` it wrote."""
        self.manifest, self.device = manifest, device
        self._stores = {store.layer: store for store in stores}
        _check_stores(manifest, self._stores)
        self._parts = {
            (index, projection): layer.empty_parts(projection, _META)
            for index, layer in manifest.layers.items()
            for projection in PROJECTIONS
        }
        self._load_dense, self._unwritten = load_dense, set(dense_parameters)
        self._parameters, self._tried = dense_parameters, set[str]()
        self.mtp: MtpWriter | None = None
        """The writer of the multi-token prediction layer, if the engine drafts with one."""
        self.restart()

    def restart(self) -> None:
        """Forgets which tensors have arrived, so that a new update can begin."""
        self._arrivals = Arrivals(self.manifest)
        self._waiting: Tensors = []
        self._finite: dict[str, Tensor] = {}
        self._tied_sums: dict[str, Tensor] = {}
        self._halves: dict[tuple[int, int], dict[str, Tensor]] = {}
        self._kept_halves: set[tuple[int, int]] = set()
        if self.mtp:
            self.mtp.restart()

    def write_dense(self, name: str, tensor: Tensor) -> None:
        """Takes a tensor outside the routed experts. The engine may get it only at the next `flush`."""
        manifest = self.manifest
        name = name if name in manifest.dense else manifest.aliases.get(name, name)
        if (target := manifest.tied.get(name, name)) not in manifest.dense:
            return self._leave_out(name, tensor)
        wanted = manifest.dense[target]
        _check(name, tensor, wanted.shape, _UNQUANTIZED if wanted.dtype.is_floating_point else (wanted.dtype,))
        tensor = tensor.to(self.device, wanted.dtype)
        if tensor.is_floating_point() and tensor.numel():
            self._finite[name] = is_finite(tensor)
        if target in manifest.tied.values():
            self._tied_sums[name] = checksum(tensor)
        self._arrivals.note_dense(name)
        if target in self._tried:
            self._waiting.append((target, tensor))
        else:
            self._try(target, tensor)

    def _leave_out(self, name: str, tensor: Tensor) -> None:
        if self.manifest.unused.is_outside(name):
            return self.mtp.read(name, tensor) if self.mtp else None
        if not name.endswith(FREQUENCIES):
            raise SyncError(f"the sampler does not know the tensor {name}")
        self.manifest.unused.check_frequencies(name, tensor)

    def _try(self, name: str, tensor: Tensor) -> None:
        """Loads one tensor alone, the first time that its name arrives, as engines silently skip unknown names."""
        try:
            written = self._load_dense([(name, tensor)]) & self._parameters
        except (KeyError, ValueError) as error:
            raise SyncError(f"the engine's model has no place for {name}: {error}") from error
        if not written and name not in self.manifest.optional:
            raise SyncError(f"the engine's model has no place for {name}, which the learner's model uses")
        self._tried.add(name)
        self._unwritten -= written

    def flush(self) -> None:
        """Hands the waiting dense tensors to the engine in one call, as each call scans all its parameters."""
        waiting, self._waiting = self._waiting, []
        if waiting:
            self._load_dense(waiting)

    def write_piece(self, piece: Piece, tensor: Tensor) -> Tensor:
        """Writes one part of some experts, [experts, ...] in the kernels' layout.

        Returns the values for checksumming, from the sampler's own memory if this rank holds all these experts.
        """
        if piece.layer in self.manifest.unused.draft_layers:
            return self.mtp.write_piece(piece, tensor) if self.mtp else tensor.to(self.device)
        if (part := self._parts.get(piece[:2], {}).get(piece.part)) is None or not piece.first < piece.end <= len(part):
            raise SyncError(f"the sampler does not know the tensor {piece.name}")
        _check(piece.name, tensor, (piece.end - piece.first, *part.shape[1:]), (part.dtype,))
        self._arrivals.note_experts(piece.layer, piece.projection, slice(piece.first, piece.end), piece.part)
        store = self._stores[piece.layer]
        first, end = max(piece.first, store.held.start), min(piece.end, store.held.stop)
        if first < end:
            own = tensor[first - piece.first : end - piece.first]
            if len(written := store.write(piece.projection, piece.part, first - store.held.start, own)) == len(tensor):
                return written
        return tensor.to(self.device)

    def write_quantized(self, layer: int, expert: int, projection: str, part: str, tensor: Tensor) -> None:
        """Writes one row-major part of an expert's quantized matrix, as an export stores it."""
        where = f"{part} of {self._locate(layer, expert, projection)}"
        experts = self.manifest.layers[layer]
        if not experts.spec.quantized:
            raise SyncError(f"{where} is quantized, but the engine's spec keeps that layer in BF16")
        wanted = getattr(QuantizedTensor.empty(experts.matrix_shape(projection), _META), part)
        _check(where, tensor, wanted.shape, (wanted.dtype,))
        # Each part is tiled by itself, so any small tensors can stand in for the other two.
        others = QuantizedTensor.empty((1, 1, BLOCK), torch.device("cpu"))
        tiled = getattr(PackedWeight.tiled(others._replace(**{part: tensor.to(self.device)[None]})), part)
        self.write_piece(Piece(layer, projection, part, expert, expert + 1), tiled)

    def write_matrix(self, layer: int, expert: int, projection: str, matrix: Tensor) -> None:
        """Takes an expert's unquantized `gate_proj`, `up_proj`, `gate_up_proj` or `down_proj`, and quantizes it."""
        where = self._locate(layer, expert, projection)
        _check(where, matrix, self.manifest.layers[layer].matrix_shape(projection), _UNQUANTIZED)
        self._arrivals.note_experts(layer, projection, slice(expert, expert + 1))
        store, key = self._stores[layer], (layer, expert)
        if expert not in store.held:
            return
        if projection in PROJECTIONS:
            if projection == "gate_up_proj":
                self._halves.pop(key, None)
            return store.load(expert, projection, matrix.to(self.device, torch.bfloat16))
        # Gate and up may share an outer scale, so the first of them waits for the other. It is copied, because
        # transports reuse their buffers.
        halves = self._halves.setdefault(key, {})
        halves[projection] = matrix.to(self.device, torch.bfloat16, copy=True)
        if len(halves) == 2:
            store.load(expert, "gate_up_proj", torch.cat([halves["gate_proj"], halves["up_proj"]]))
            if key not in self._kept_halves:
                del self._halves[key]

    def _locate(self, layer: int, expert: int, projection: str) -> str:
        where = f"{projection} of expert {expert} in layer {layer}"
        if layer not in self.manifest.layers or expert >= self.manifest.layers[layer].experts:
            raise SyncError(f"the model has no {where}")
        return where

    def check_destination(self, rank: int, size: int) -> None:
        """Raises `SyncError` unless this is that rank, out of `size` that share the experts."""
        for ours in (store.ranks for store in self._stores.values()):
            if (ours.rank, ours.size) != (rank, size):
                raise SyncError(
                    f"the learner sent the experts of sampler rank {rank} of {size} to rank {ours.rank} of "
                    f"{ours.size}: set the sampler's expert_parallel_size to 1, so that each rank gets all experts"
                )

    def check(self, own_experts_only: bool = False) -> None:
        """Raises `Incomplete` if a tensor is missing, and `SyncError` if one that arrived is bad."""
        needed = {
            index: store.held if own_experts_only else range(store.experts) for index, store in self._stores.items()
        }
        # Unpaired halves may belong to an abandoned update. Both are kept from now on, so a retry can replace either.
        self._kept_halves |= self._halves.keys()
        if missing := self._arrivals.missing(needed) or list(self._unpaired()):
            raise Incomplete(f"the weights lack {missing[0]} ({len(missing)} tensors in all)")
        if self.mtp:
            self.mtp.check(own_experts_only)
        if self._unwritten:
            raise SyncError(f"no tensor of the learner's model fills the engine's {min(self._unwritten)}")
        faults = {f"{name} holds a NaN or an infinity": ~good for name, good in self._finite.items()}
        for layer, store in self._stores.items():
            for projection in PROJECTIONS:
                faults[f"{projection} in layer {layer} holds a NaN or an infinity"] = ~store.is_finite(projection)
        for head, embedding in self.manifest.tied.items():
            if self._arrivals.has_dense(head) and self._arrivals.has_dense(embedding):
                message = f"{head} differs from {embedding}, although the config ties them: {UNTIE}"
                faults[message] = self._tied_sums[head] != self._tied_sums[embedding]
        for message, holds in zip(faults, torch.stack([flag.to(self.device) for flag in faults.values()]).tolist()):
            if holds:
                raise SyncError(message)

    def _unpaired(self) -> Iterator[str]:
        for (layer, expert), halves in self._halves.items():
            yield from (self._locate(layer, expert, half) for half in {"gate_proj", "up_proj"} - halves.keys())


def check_unquantized(name: str, tensor: Tensor) -> None:
    """Raises `SyncError` unless the tensor has a floating-point type of 16 bits or more."""
    _check(name, tensor, tensor.shape, _UNQUANTIZED)


def _check(name: str, tensor: Tensor, shape: Iterable[int], dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in dtypes:
        remedy = ": use an unquantized checkpoint" if dtypes is _UNQUANTIZED else ""
        raise SyncError(f"{name} is {tensor.dtype}, not {dtypes[0]}{remedy}")
    if tuple(tensor.shape) != tuple(shape):
        raise SyncError(f"{name} is of shape {tuple(tensor.shape)}, not {tuple(shape)}")


def _check_stores(manifest: Manifest, stores: dict[int, ExpertStore]) -> None:
    for index in sorted(manifest.layers.keys() | stores.keys()):
        ours, theirs = (
            side and (side.experts, side.hidden, side.inner) for side in (stores.get(index), manifest.layers.get(index))
        )
        if ours != theirs:
            raise SettingError(
                f"in layer {index} the experts' count, hidden size and width are {ours} in the engine's model and "
                f"{theirs} in transformers': remove the overrides that change the model"
            )
