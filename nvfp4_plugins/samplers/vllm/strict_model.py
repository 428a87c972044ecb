"""The strict model as a vLLM model."""

from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionBackend

from ...decoder import blocks
from ...operands import Rotation
from ...ranks import Ranks
from ..strict import StrictModel
from .attention import Backend, Int8Backend


class _Int8Attention(Attention):
    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        """From 0.29 vLLM asks the backend itself."""
        spec = super().get_kv_cache_spec(vllm_config)
        return spec if hasattr(AttentionBackend, "customize_spec") else Int8Backend.customize_spec(spec)


class StrictForCausalLM(StrictModel):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        ranks, spec = Ranks(get_tp_group()), vllm_config.quant_config.spec
        super().__init__(vllm_config.model_config.hf_config, spec, ranks)
        module, backend = (_Int8Attention, Int8Backend) if spec.kv_cache == "int8" else (Attention, Backend)
        attention = self.description.body.mixers(blocks.Attention)
        self._places = {block.layer: place for place, block in enumerate(attention)}
        self.attention = nn.ModuleList(
            module(
                block.heads // ranks.size,
                block.head_size,
                block.scale,
                max(1, block.kv_heads // ranks.size),
                cache_config=vllm_config.cache_config,
                prefix=f"layers.{block.layer}.attn",
                attn_backend=backend,
            )
            for block in attention
        )

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        embeddings = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        # There is no metadata while vLLM measures memory.
        batch = (get_forward_context().attn_metadata or {}).get(self.attention[0].layer_name)
        slots = batch.slots if batch and len(batch.slots) == len(embeddings) else None
        return self.decode(embeddings, positions, self._attend, slots)

    def _attend(self, block: blocks.Attention, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None) -> Tensor:
        layer: Any = self.attention[self._places[block.layer]]
        layer.impl.rotation = rotation
        return layer(q, k, v)
