"""Tracks which of the manifest's tensors have arrived in a weight update."""

from collections.abc import Mapping

import numpy

from ..format import PackedWeight
from .manifest import Manifest

_MATRICES = ("gate_proj", "up_proj", "down_proj")
_SPANS = {"gate_proj": slice(0, 1), "up_proj": slice(1, 2), "gate_up_proj": slice(0, 2), "down_proj": slice(2, 3)}
_PARTS = {part: slice(index, index + 1) for index, part in enumerate(PackedWeight._fields)}


class Arrivals:
    """Records the order in which tensors arrive, to tell a complete update from an incomplete one.

    Nothing marks the start of a checkpoint's tensors. So when a tensor arrives again, its first copy and everything
    before that count as an abandoned update. A complete retry is thus accepted, and two incomplete attempts do not add
    up to a complete one.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        # Tensors are numbered from 1 as they arrive. Those up to `_abandoned` no longer count.
        self._count = self._abandoned = 0
        self._dense: dict[str, int] = {}
        self._experts = {
            index: numpy.zeros((layer.experts, len(_MATRICES), len(_PARTS)), numpy.int64)
            for index, layer in manifest.layers.items()
        }

    def _next(self, previous: int) -> int:
        self._count, self._abandoned = self._count + 1, max(self._abandoned, previous)
        return self._count

    def note_dense(self, name: str) -> None:
        """Records the arrival of a tensor outside the routed experts."""
        self._dense[name] = self._next(self._dense.get(name, 0))

    def note_experts(self, layer: int, projection: str, experts: slice, part: str = "bf16") -> None:
        """Records the arrival of one part of a projection for some experts. `bf16` counts as all its parts."""
        numbers = self._experts[layer][experts, _SPANS[projection], _PARTS.get(part, slice(None))]
        numbers[...] = self._next(int(numbers.max()))

    def has_dense(self, name: str) -> bool:
        """Returns whether the tensor has arrived in the current update."""
        return self._dense.get(name, 0) > self._abandoned

    def missing(self, needed: Mapping[int, range]) -> list[str]:
        """Lists the missing tensors, given the experts that are needed of each layer.

        A tied LM head counts as its embedding, as it does in transformers.
        """
        present = {self._manifest.tied.get(name, name) for name in self._dense if self.has_dense(name)}
        return [name for name in self._manifest.dense if name not in present] + [
            f"{_MATRICES[matrix]} of expert {expert} in layer {layer}"
            for layer, numbers in self._experts.items()
            for expert, matrix in numpy.argwhere(numbers.min(-1) <= self._abandoned).tolist()
            if expert in needed[layer]
        ]
