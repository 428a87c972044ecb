"""Stores one layer's experts under `quantizer` alignment, in the same parameters but in FlashInfer's byte order."""

import torch
from torch import Tensor

from ..errors import SettingError
from ..ops.experts import PackedExperts
from ..sync.store import ExpertStore
from ..vendors import flashinfer


class FlashInferStore(ExpertStore):
    """Reorders the bytes as they arrive, so that no weight is held twice and a load needs no post-processing."""

    def write(self, projection: str, part: str, first: int, tensor: Tensor) -> Tensor:
        flashinfer.lay_out(projection, part, tensor, target := self.parts()[projection, part].data, first)
        return tensor.to(target.device)

    @torch.compiler.disable
    def own_share(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Returns the contribution of this rank's experts to the layer's output, [tokens, hidden size]."""
        if not len(hidden):
            return torch.empty_like(hidden)
        parts = self.parts()
        # This cannot run while loading, as sleep would discard what FlashInfer allocates. Engines run eagerly before
        # they capture a graph, so it is safe here.
        inner = parts["gate_up_proj", "outer_scale"].shape[1] // 2
        flashinfer.verify(self.spec, hidden.shape[1], inner, top_k_index.shape[1], hidden.device)
        return flashinfer.experts(hidden, top_k_index, top_k_weights, parts, self.held, self.experts, self.spec)

    def packed(self) -> PackedExperts:
        raise SettingError("these experts are laid out for FlashInfer: use alignment=experts to read them")
