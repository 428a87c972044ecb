"""Loads unquantized tensors into a sampler, by the names that checkpoints give them."""

import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..errors import SyncError
from ..models.layout import layer_index
from .store import ExpertStore

_MATRICES = ("gate_proj", "up_proj", "down_proj")
# The names of the matrices of one expert, and of those of all experts at once.
_SINGLE = dict(zip(("w1", "w3", "w2", *_MATRICES), _MATRICES * 2))
_FUSED = {
    ".input_linear.weight": "gate_up_proj",
    ".output_linear.weight": "down_proj",
    ".experts.gate_up_proj": "gate_up_proj",
    ".experts.down_proj": "down_proj",
}
# A tied head, and what old checkpoints hold beside their weights.
_NEEDLESS = ("lm_head.weight", "rotary_emb.inv_freq")


class CheckpointLoader:
    def __init__(
        self,
        dense: Iterable[str],
        stores: Iterable[ExpertStore],
        load_dense: Callable[[list[tuple[str, Tensor]]], object],
    ) -> None:
        """`dense` names the tensors outside the routed experts, which go to `load_dense`."""
        self._dense, self._load_dense = set(dense), load_dense
        self._stores = {store.layer: store for store in stores}
        self._whole = self._dense | {
            _label(layer, expert, matrix)
            for layer, store in self._stores.items()
            for expert in range(store.experts)
            for matrix in _MATRICES
        }
        self._arrived: set[str] = set()

    @torch.no_grad()
    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            store = self._stores.get(layer_index(name))  # type: ignore[arg-type]
            single = re.search(r"\.experts\.(\d+)\.(\w+)\.weight$", name)
            if name in self._dense:
                self._load_dense([(name, tensor)])
                self._arrived.add(name)
            elif store and single and single[2] in _SINGLE:
                self._load_expert(store, int(single[1]), _SINGLE[single[2]], tensor)
            elif store and (fused := next(filter(name.endswith, _FUSED), None)):
                for expert, matrix in enumerate(tensor):
                    self._load_expert(store, expert, _FUSED[fused], matrix)
            elif not name.endswith(_NEEDLESS):
                raise SyncError(f"the sampler does not know the tensor {name}")

    def _load_expert(self, store: ExpertStore, expert: int, projection: str, matrix: Tensor) -> None:
        store.load(expert, projection, matrix)
        halves = _MATRICES[:2] if projection == "gate_up_proj" else [projection]
        self._arrived |= {_label(store.layer, expert, half) for half in halves}

    def finish(self) -> None:
        """Raises unless every weight has arrived. What is missing can still follow."""
        if missing := self._whole - self._arrived:
            raise SyncError(f"the weights lack {min(missing)} ({len(missing)} tensors in all)")
        try:
            for store in self._stores.values():
                store.finish_loading(required=False)
        finally:
            self.restart()

    def restart(self) -> None:
        self._arrived = set()
        for store in self._stores.values():
            store.forget_loading()


def _label(layer: int, expert: int, matrix: str) -> str:
    return f"{matrix} of expert {expert} in layer {layer}"
