"""The learner's side of a sync."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..errors import SyncError
from ..format import named_parts
from ..models.experts import from_gpt_oss
from ..models.layout import PROJECTIONS, UNTIE
from ..ops.backend import describe
from ..ops.checksum import checksum
from ..ops.experts import is_finite, pack_weight
from ..spec import ExecutionSpec
from . import wire
from .manifest import Manifest


class Share(NamedTuple):
    """In a state dict, an expert weight that the host spreads over ranks in a way of its own."""

    experts: Tensor
    """This rank's whole experts, in the layout of transformers' module. E may be 0."""
    gather: Callable[[Tensor], Tensor]
    """Turns a tensor with one entry for each of those into one for all experts. Every rank calls it."""


class Sender:
    """Turns a model's state dict, sharded or not, into the wire's stream. Make it before the model is wrapped."""

    def __init__(self, model: Any, spec: ExecutionSpec) -> None:
        self._spec, self._manifest = spec, Manifest(model, spec)
        self._previous: dict[str, int] = {}
        self.statistics: dict[str, float] = {}
        """Of the last complete stream."""

    def __call__(
        self, state: Mapping[str, Any], device: torch.device, max_bytes: int, version: int
    ) -> Iterator[tuple[str, Tensor]]:
        """Every rank must drain the stream, as it gathers. Expert tensors are cut to at most `max_bytes`."""
        header = {
            "format": wire.FORMAT_VERSION,
            "version": version,
            "fingerprint": self._spec.fingerprint,
            "spec": self._spec.to_dict(),
            "layers": [[index, layer.spec.quantized] for index, layer in self._manifest.layers.items()],
            "platform": describe(device, self._spec),
        }
        yield wire.HEADER, wire.encode(header, device)

        sums: dict[str, Tensor] = {}
        finite: dict[str, Tensor] = {}
        for source, name, tensor in self._tensors(state, device, max_bytes):
            if tensor.is_floating_point() and tensor.numel():
                finite[source] = finite.get(source, True) & is_finite(tensor)
            sums[name] = checksum(tensor)
            yield name, tensor

        # Read once, at the end, so that the GPU never waits for the CPU.
        for source, good in zip(finite, torch.stack(list(finite.values())).tolist()):
            if not good:
                raise SyncError(f"{source} holds a NaN or an infinity: resume from a checkpoint before the divergence")
        checksums = dict(zip(sums, torch.stack(list(sums.values())).tolist()))
        self._check_tied_head(state, device, checksums)
        changed = [value != self._previous.get(name) for name, value in checksums.items() if wire.Piece.parse(name)]
        # One number for all the weights, small enough for any logger's floats.
        self.statistics = {
            "changed_fraction": sum(changed) / len(changed),
            "checksum": hash(tuple(checksums.values())) % 2**24,
        }
        self._previous = checksums
        yield wire.CHECKSUMS, wire.encode(checksums, device)

    def _check_tied_head(self, state: Mapping[str, Any], device: torch.device, checksums: dict[str, int]) -> None:
        """A tied head is not sent. Sharding or moving a model can untie it, so its contents are compared each time."""
        for head, embedding in self._manifest.tied.items():
            if head in set(state) and checksum(_whole(state[head], device, torch.bfloat16)) != checksums[embedding]:
                raise SyncError(f"{head} differs from {embedding}, although the config ties them: {UNTIE}")

    def _tensors(
        self, state: Mapping[str, Any], device: torch.device, max_bytes: int
    ) -> Iterator[tuple[str, str, Tensor]]:
        """(name in the model, name on the wire, tensor). Laid back to back, each starts aligned for its dtype."""
        for index, layer in self._manifest.layers.items():
            for projection in PROJECTIONS:
                source = f"{layer.source}.{projection}"
                pack = functools.partial(self._pack, projection, layer.spec)
                for part, tensor in _pack_then_gather(state[source], device, pack):
                    step = max(1, max_bytes // tensor[0].nbytes)
                    for first in range(0, len(tensor), step):
                        piece = wire.Piece(index, projection, part, first, min(first + step, len(tensor)))
                        yield source, piece.name, tensor[piece.first : piece.end]
        for name, dense in sorted(self._manifest.dense.items(), key=lambda item: -item[1].dtype.itemsize):
            yield dense.source, name, _whole(state[dense.source], device, dense.dtype)

    def _pack(self, projection: str, spec: ExecutionSpec, weight: Tensor) -> dict[str, Tensor]:
        return named_parts(pack_weight(from_gpt_oss(weight, projection) if self._manifest.gpt_oss else weight, spec))


def _whole(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    tensor = tensor.detach().to(device, non_blocking=True).to(dtype)
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).contiguous()


def _pack_then_gather(
    weight: Tensor | Share, device: torch.device, pack: Callable[[Tensor], dict[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    if isinstance(weight, Share):
        for part, local in pack(weight.experts.to(device)).items():
            yield part, weight.gather(local)
        return
    weight = weight.detach().to(device, non_blocking=True)
    if isinstance(weight, DTensor) and not set(weight.placements) <= {Shard(0), Replicate()}:
        weight = weight.bfloat16().full_tensor()  # type: ignore[attr-defined]  # these shards cut through experts
    if not isinstance(weight, DTensor):
        yield from pack(weight).items()
        return
    for part, local in pack(weight.to_local()).items():
        whole = torch.empty(len(weight), *local.shape[1:], device="meta")
        shards = DTensor.from_local(
            local, weight.device_mesh, weight.placements, shape=whole.shape, stride=whole.stride()
        )
        yield part, shards.full_tensor()
