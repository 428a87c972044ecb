"""The strict model as a vLLM model."""

from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention

from ...ranks import Ranks
from ..strict import StrictModel
from .attention import Backend


class StrictForCausalLM(StrictModel):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config.model_config.hf_config, vllm_config.quant_config.spec, Ranks(get_tp_group()))
        self.attention = nn.ModuleList(
            Attention(
                self.heads,
                module.head_dim,
                module.scaling,
                self.kv_heads,
                cache_config=vllm_config.cache_config,
                prefix=f"layers.{module.layer_idx}.attn",
                attn_backend=Backend,
            )
            for module in self.attention_modules()
        )

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        embeddings = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        return self.decode(embeddings, positions, lambda module, *qkv: self.attention[module.layer_idx](*qkv))
