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
    """A state dict entry for an expert weight that the framework shards in its own way, and not as a DTensor."""

    experts: Tensor
    """This rank's whole experts, in the layout of transformers' module. A rank may hold none."""
    gather: Callable[[Tensor], Tensor]
    """Gathers a tensor of [this rank's experts, ...] into [all experts, ...]. Every rank must call it."""


class Sender:
    """Turns a state dict, sharded or not, into a packed stream. Create it before the model is wrapped for sharding."""

    def __init__(self, model: Any, spec: ExecutionSpec) -> None:
        self._spec, self._manifest = spec, Manifest(model, spec)
        self._previous: dict[str, int] = {}
        self.statistics: dict[str, float] = {}
        """The statistics of the last complete stream."""

    def __call__(
        self, state: Mapping[str, Any], device: torch.device, max_bytes: int, version: int
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the stream's named tensors, with expert tensors split along the experts to fit `max_bytes`.

        Every rank must consume the whole stream, as it runs all-gathers. Raises `SyncError` before the checksums if a
        weight is not finite, or if a tied LM head differs from the embedding.
        """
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

        # These are read only at the end, as each read would synchronize the CPU with the GPU.
        for source, good in zip(finite, torch.stack(list(finite.values())).tolist()):
            if not good:
                raise SyncError(f"{source} holds a NaN or an infinity: resume from a checkpoint before the divergence")
        checksums = dict(zip(sums, torch.stack(list(sums.values())).tolist()))
        self._check_tied_head(state, device, checksums)
        changed = [value != self._previous.get(name) for name, value in checksums.items() if wire.Piece.parse(name)]
        # The checksum covers all weights, and has 24 bits so that a logger's FP32 holds it exactly.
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
        """Yields (name in the model, name on the wire, tensor), ordered so that each is aligned when packed."""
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
