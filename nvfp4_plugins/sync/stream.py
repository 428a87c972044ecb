"""Reads the packed stream that a `Sender` makes."""

from typing import Any

import torch
from torch import Tensor

from ..errors import SyncError
from ..ops.backend import FP4_CORES, describe
from ..ops.checksum import checksum
from ..spec import ExecutionSpec
from . import wire
from .writer import Writer


class StreamReader:
    """Reads one packed stream, starting with its header."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._sums: dict[str, Tensor] = {}
        self._expected: dict[str, int] = {}
        # These are raised only in `check`, as a stray tensor may be the start of a checkpoint that replaces the stream.
        self._faults: list[str] = []
        self.version: int | None = None
        self.own_experts_only = False
        """Whether the stream is meant for this rank alone, and so leaves out the other ranks' experts."""

    def read(self, name: str, tensor: Tensor) -> None:
        """Loads one tensor. Raises `SyncError` if the header or the tensor does not match this sampler."""
        writer, manifest = self._writer, self._writer.manifest
        if name in self._sums:
            self._faults.append(f"{name} arrived twice")
        if name == wire.HEADER:
            self._shake_hands(wire.decode(tensor))
        elif name == wire.CHECKSUMS:
            self._expected = wire.decode(tensor)
        elif piece := wire.Piece.parse(name):
            self._sums[name] = checksum(writer.write_piece(piece, tensor))
        else:
            wanted = manifest.dense.get(manifest.aliases.get(name, name))
            if wanted and tensor.dtype != wanted.dtype:
                self._faults.append(f"{name} is {tensor.dtype}, not {wanted.dtype}")
            writer.write_dense(name, tensor := tensor.to(writer.device))
            self._sums[name] = checksum(tensor)

    def _shake_hands(self, header: dict[str, Any]) -> None:
        spec = self._writer.manifest.spec
        if header["format"] != wire.FORMAT_VERSION:
            raise SyncError(f"the learner sends wire format {header['format']}: install one nvfp4-plugins on all nodes")
        if header["fingerprint"] != spec.fingerprint:
            differences = ExecutionSpec.from_dict(header["spec"]).differences(spec)
            raise SyncError(f"learner and sampler have different fingerprints: {differences}")
        ours = [[index, layer.spec.quantized] for index, layer in self._writer.manifest.layers.items()]
        if header["layers"] != ours:
            differing = sorted({index for index, _ in set(map(tuple, header["layers"])) ^ set(map(tuple, ours))})
            raise SyncError(f"learner and sampler convert different layer sets: they disagree on layers {differing}")
        facts = describe(self._writer.device, spec)
        if (theirs := header["platform"].get(FP4_CORES)) != facts[FP4_CORES]:
            raise SyncError(
                f"{FP4_CORES} are {theirs} in the learner and {facts[FP4_CORES]} in the sampler, "
                "and the two kinds round differently: pass --nvfp4 tensor_cores=16bit"
            )
        for fact, value in facts.items() if spec.alignment == "strict" else ():
            if header["platform"].get(fact) != value:
                raise SyncError(
                    f"strict alignment needs the same {fact} on both sides, but the learner has "
                    f"{header['platform'].get(fact)} and the sampler {value}: match them, or use alignment=experts"
                )
        if destination := header.get("destination"):
            self._writer.check_destination(*destination)
        self.version, self.own_experts_only = header["version"], bool(destination)

    def check(self) -> None:
        """Raises `SyncError` unless exactly the tensors that the learner listed have arrived, unchanged."""
        if self._faults:
            raise SyncError(self._faults[0])
        if missing := sorted(self._expected.keys() - self._sums.keys()):
            raise SyncError(f"the sync lacks {missing[0]} ({len(missing)} tensors in all)")
        for name, value in zip(self._sums, torch.stack(list(self._sums.values())).tolist() if self._sums else ()):
            if name not in self._expected:
                raise SyncError(f"{name} arrived, but the learner did not send it")
            if value != self._expected[name]:
                raise SyncError(f"{name} has a wrong checksum: the transport changed it")
