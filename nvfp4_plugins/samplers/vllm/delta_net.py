"""Keeps a strict delta net's state in one of vLLM's Mamba state caches, which vLLM allocates, copies and frees."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from ...operands import DeltaCache, DeltaWeights
from ...ops.delta_net import delta_net
from ...sequences import Sequences


class Batch(NamedTuple):
    """The metadata of one step for the delta net layers. `derived` caches `sequences_and_slots`."""

    starts: Tensor
    counts: Tensor
    table: Tensor
    longest: int
    block_size: int
    derived: dict[bool, tuple[Sequences, Tensor]]

    def sequences_and_slots(self) -> tuple[Sequences, Tensor]:
        """Returns the sequences and each one's page, [sequences].

        They are computed in the forward pass, once for all layers, so that a CUDA graph captures the computation.
        """
        capturing = self.table.is_cuda and torch.cuda.is_current_stream_capturing()
        if capturing not in self.derived:
            # With prefix caching vLLM has copied the state to the block of the sequence's last token.
            last = ((self.counts - 1) // self.block_size).clamp(0, self.table.shape[1] - 1)
            slots = self.table.gather(1, last.long()[:, None])[:, 0]
            self.derived[capturing] = Sequences(self.starts, self.counts, self.table, self.longest), slots
        return self.derived[capturing]


class Builder(AttentionMetadataBuilder):
    """Builds a `Batch` from vLLM's common attention metadata, without copying its tensors."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        step, size = common_attn_metadata, self.kv_cache_spec.block_size
        return Batch(step.query_start_loc, step.seq_lens, step.block_table_tensor, step.max_query_len, size, {})


class Backend(AttentionBackend):
    """A state-space backend that only supplies the metadata builder."""

    @staticmethod
    def get_name() -> str:
        return "NVFP4_DELTA_NET"

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class CachedDeltaNet(nn.Module, MambaBase):
    """One delta net layer, which presents each sequence's page to vLLM as a single flat BF16 state."""

    def __init__(self, page_size: int, head_size: int, prefix: str) -> None:
        super().__init__()
        self._page_size, self._head_size, self.prefix = page_size, head_size, prefix
        self.kv_cache = (torch.empty(0),)
        get_current_vllm_config().compilation_config.static_forward_context[prefix] = self

    def get_state_shape(self) -> tuple[tuple[int]]:
        return ((self._page_size,),)

    def get_state_dtype(self) -> tuple[torch.dtype]:
        return (torch.bfloat16,)

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        """Asks for no further page per drafted token, as a rejected draft is taken back within the sequence's page."""
        spec = super().get_kv_cache_spec(vllm_config)
        return dataclasses.replace(spec, num_speculative_blocks=0) if vllm_config.speculative_config else spec

    @property
    def mamba_type(self) -> MambaAttentionBackendEnum:
        return MambaAttentionBackendEnum.GDN_ATTN

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def forward(self, x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights) -> Tensor:
        """Runs `ops.delta_net` on this step's tokens, and updates the cached states in place."""
        batch = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if batch is None:  # vLLM is measuring memory, so this runs as one sequence
            ends = torch.arange(2, dtype=torch.int32, device=x.device) * len(x)
            return delta_net(x, a, b, weights, self._head_size, Sequences(ends, ends[1:], ends[:1], len(x)))
        sequences, slots = batch.sequences_and_slots()
        return delta_net(x, a, b, weights, self._head_size, sequences, DeltaCache(self.kv_cache[0], slots))
