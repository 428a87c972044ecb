"""The learner's side of a sync."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..decoder.mtp import describe_mtp
from ..errors import SyncError
from ..format import named_parts
from ..models.experts import from_gpt_oss
from ..models.layout import PROJECTIONS, UNTIE
from ..ops.backend import describe
from ..ops.checksum import checksum
from ..ops.experts import is_finite, pack_weight
from ..ranks import share_of
from ..spec import ExecutionSpec
from . import wire
from .manifest import Dense, Experts, Manifest
from .mtp import mtp_manifest


class Share(NamedTuple):
    """A state dict entry for an expert weight that the framework shards in its own way, and not as a DTensor."""

    experts: Tensor
    """This rank's whole experts, in the layout of transformers' module. A rank may hold none."""
    gather: Callable[..., Tensor]
    """Gathers a tensor of [this rank's experts, ...] into [all experts, ...]. Every rank must call it.

    If every rank also passes a range of experts, each gets only those.
    """


class Sender:
    """Turns a state dict, sharded or not, into a packed stream. Create it before the model is wrapped for sharding.

    With a `destination`, the rank and size of a sampler, the stream has only the experts that this one rank holds.
    """

    def __init__(self, model: Any, spec: ExecutionSpec, destination: tuple[int, int] | None = None) -> None:
        self._spec, self._manifest, self._destination = spec, Manifest(model, spec), destination
        self._config = model.config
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
            **({"destination": self._destination} if self._destination else {}),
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
        bad = [source for source, good in zip(finite, torch.stack(list(finite.values())).tolist()) if not good]
        checksums = dict(zip(sums, torch.stack(list(sums.values())).tolist()))
        bad, every = self._of_all_ranks(bad, checksums)
        if bad:
            raise SyncError(f"{bad[0]} holds a NaN or an infinity: resume from a checkpoint before the divergence")
        self._check_tied_head(state, device, checksums)
        changed = [value != self._previous.get(name) for name, value in every.items() if wire.Piece.parse(name)]
        # The checksum covers all weights, and has 24 bits so that a logger's FP32 holds it exactly.
        self.statistics = {
            "changed_fraction": sum(changed) / len(changed),
            "checksum": hash(tuple(every.values())) % 2**24,
        }
        self._previous = every
        yield wire.CHECKSUMS, wire.encode(checksums, device)

    def _of_all_ranks(self, bad: list[str], checksums: dict[str, int]) -> tuple[list[str], dict[str, int]]:
        """Adds the other ranks' non-finite weights and checksums, so that all ranks fail together and report alike."""
        if not (self._destination and torch.distributed.is_initialized()):
            return bad, checksums
        ranks: list[Any] = [None] * torch.distributed.get_world_size()
        pieces = {name: value for name, value in checksums.items() if wire.Piece.parse(name)}
        torch.distributed.all_gather_object(ranks, (bad, pieces))
        every = {name: value for _, sums in ranks for name, value in sums.items()}
        return [name for names, _ in ranks for name in names], every | checksums

    def _check_tied_head(self, state: Mapping[str, Any], device: torch.device, checksums: dict[str, int]) -> None:
        """A tied head is not sent. Sharding or moving a model can untie it, so its contents are compared each time."""
        for head, embedding in self._manifest.tied.items():
            if head in set(state) and checksum(_whole(state[head], device, torch.bfloat16)) != checksums[embedding]:
                raise SyncError(f"{head} differs from {embedding}, although the config ties them: {UNTIE}")

    def _tensors(
        self, state: Mapping[str, Any], device: torch.device, max_bytes: int
    ) -> Iterator[tuple[str, str, Tensor]]:
        """Yields (name in the model, name on the wire, tensor), ordered so that each is aligned when packed."""
        layers, dense_tensors = self._contents(state)
        for index, layer in layers.items():
            wanted = share_of(layer.experts, *self._destination or (0, 1))
            for projection in PROJECTIONS:
                source = f"{layer.source}.{projection}"
                pack = functools.partial(self._pack, projection, layer.spec)
                for part, tensor in _pack_then_gather(state[source], device, pack, wanted):
                    step = max(1, max_bytes // tensor[0].nbytes)
                    for first, rows in zip(wanted[::step], tensor.split(step)):
                        yield source, wire.Piece(index, projection, part, first, first + len(rows)).name, rows
        for name, dense in sorted(dense_tensors.items(), key=lambda item: -item[1].dtype.itemsize):
            yield dense.source, name, _whole(state[dense.source], device, dense.dtype)

    def _contents(self, state: Mapping[str, Any]) -> tuple[dict[int, Experts], dict[str, Dense]]:
        """Returns what to send: the policy, and a multi-token prediction layer if the state has one."""
        policy = self._manifest
        if not any(f"model.layers.{index}.enorm.weight" in set(state) for index in policy.unused.draft_layers):
            return policy.layers, policy.dense
        mtp = mtp_manifest(describe_mtp(self._config), policy)
        return policy.layers | mtp.layers, policy.dense | mtp.dense

    def _pack(self, projection: str, spec: ExecutionSpec, weight: Tensor) -> dict[str, Tensor]:
        return named_parts(pack_weight(from_gpt_oss(weight, projection) if self._manifest.gpt_oss else weight, spec))


def _whole(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    tensor = tensor.detach().to(device, non_blocking=True).to(dtype)
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).contiguous()


def _pack_then_gather(
    weight: Tensor | Share, device: torch.device, pack: Callable[[Tensor], dict[str, Tensor]], wanted: range
) -> Iterator[tuple[str, Tensor]]:
    """Yields each packed part of the `wanted` experts."""
    if isinstance(weight, Share):
        for part, local in pack(weight.experts.to(device)).items():
            yield part, weight.gather(local, wanted)
        return
    weight = weight.detach().to(device, non_blocking=True)
    if isinstance(weight, DTensor) and not set(weight.placements) <= {Shard(0), Replicate()}:
        weight = weight.bfloat16().full_tensor()  # type: ignore[attr-defined]  # these shards cut through experts
    if not isinstance(weight, DTensor):
        yield from pack(weight[wanted.start : wanted.stop]).items()
        return
    for part, local in pack(weight.to_local()).items():
        whole = torch.empty(len(weight), *local.shape[1:], device="meta")
        shards = DTensor.from_local(
            local, weight.device_mesh, weight.placements, shape=whole.shape, stride=whole.stride()
        )
        yield part, shards.full_tensor()[wanted.start : wanted.stop]
