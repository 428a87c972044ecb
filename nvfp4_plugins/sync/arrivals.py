"""Keeps track of which tensors of the manifest an update has brought."""

import numpy

from ..format import PackedWeight
from .manifest import Manifest

_MATRICES = ("gate_proj", "up_proj", "down_proj")
_SPANS = {"gate_proj": slice(0, 1), "up_proj": slice(1, 2), "gate_up_proj": slice(0, 2), "down_proj": slice(2, 3)}
_PARTS = {part: slice(index, index + 1) for index, part in enumerate(PackedWeight._fields)}


class Arrivals:
    """Nothing marks the start of a checkpoint's tensors. So when one comes again, its first copy and everything before
    that count as an abandoned update: a whole retry is taken, and two broken attempts do not add up to a whole one.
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
        self._dense[name] = self._next(self._dense.get(name, 0))

    def note_experts(self, layer: int, projection: str, experts: slice, part: str = "bf16") -> None:
        """An unquantized matrix stands for all parts."""
        numbers = self._experts[layer][experts, _SPANS[projection], _PARTS.get(part, slice(None))]
        numbers[...] = self._next(int(numbers.max()))

    def has_dense(self, name: str) -> bool:
        return self._dense.get(name, 0) > self._abandoned

    def missing(self) -> list[str]:
        """What is missing, in words. A tied head stands in for its embedding, as it does in transformers."""
        present = {self._manifest.tied.get(name, name) for name in self._dense if self.has_dense(name)}
        return [name for name in self._manifest.dense if name not in present] + [
            f"{_MATRICES[matrix]} of expert {expert} in layer {layer}"
            for layer, numbers in self._experts.items()
            for expert, matrix in numpy.argwhere(numbers.min(-1) <= self._abandoned).tolist()
        ]
