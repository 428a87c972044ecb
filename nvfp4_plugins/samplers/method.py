"""Runs our experts inside vLLM's and SGLang's own models, under `experts` or `quantizer` alignment."""

from typing import Any

import torch
from torch import Tensor

from ..models.loading import default_device
from ..ranks import Ranks
from ..spec import ExecutionSpec
from ..sync.store import ExpertStore
from ..vendors import flashinfer
from .experts import run_experts
from .flashinfer_store import FlashInferStore


class ExpertsMethod:
    """Base of both engines' MoE methods. Each rank holds a range of whole experts, however the engine would shard."""

    def __init__(self, index: int, spec: ExecutionSpec, ranks: Ranks) -> None:
        self._index, self._spec, self._ranks = index, spec, ranks

    def create_store(self, layer: Any, experts: int, hidden: int, inner: int) -> None:
        """Allocates the experts on `layer`. Our receiver writes them, and the engine's loader never sees them."""
        kind = ExpertStore
        if self._spec.alignment == "quantizer" and self._spec.quantized:
            flashinfer.start(self._spec, hidden, inner, default_device())
            kind = FlashInferStore
        layer.nvfp4_store = kind(layer, self._index, experts, hidden, inner, self._spec, self._ranks)

    def run(self, layer: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Returns this rank's term of the output, [tokens, hidden size], which the engine then all-reduces.

        Our own kernels give the whole output on every rank, so all ranks but the first return zeros.
        """
        if isinstance(layer.nvfp4_store, FlashInferStore):
            return layer.nvfp4_store.own_share(hidden, top_k_index, top_k_weights)
        out = run_experts(layer.nvfp4_store, hidden, top_k_index, top_k_weights)
        return torch.zeros_like(out) if self._ranks.rank else out
