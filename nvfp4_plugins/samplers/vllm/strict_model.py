"""The strict model as a vLLM model."""

from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_ep_group, get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import unified_attention_with_output
from vllm.v1.attention.backend import AttentionBackend

from ...decoder import blocks
from ...ranks import Ranks
from ..exchange import Exchange
from ..strict import StrictModel
from . import data_parallel
from .attention import Backend, Int8Backend, LatentBackend


class _Int8Attention(Attention):
    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        """Applies the INT8 page size on releases before 0.29. Later ones ask the backend themselves."""
        spec = super().get_kv_cache_spec(vllm_config)
        return spec if hasattr(AttentionBackend, "customize_spec") else Int8Backend.customize_spec(spec)


class _LatentAttention(Attention):
    def __init__(self, block: blocks.LatentAttention, ranks: int, **settings: Any) -> None:
        heads, size = block.heads // ranks, block.cached_size // 2
        super().__init__(heads, size, block.scale, 1, attn_backend=LatentBackend, **settings)
        self._value_size = block.value_size

    def forward(self, q: Tensor, latent: Tensor, up: Tensor) -> Tensor:
        """Calls the backend directly, as vLLM's own forward would reshape these into heads of the cache's size."""
        out = q.new_empty(*q.shape[:2], self._value_size)
        unified_attention_with_output(q, latent, up, out, self.layer_name)
        return out


def attention_layer(block: Any, ranks: int, vllm_config: Any) -> Attention:
    """Builds vLLM's layer, with our backend, for an attention or latent attention block."""
    settings = {"cache_config": vllm_config.cache_config, "prefix": f"layers.{block.layer}.attn"}
    if isinstance(block, blocks.LatentAttention):
        return _LatentAttention(block, ranks, **settings)
    int8 = vllm_config.quant_config.spec.kv_cache == "int8"
    module, backend = (_Int8Attention, Int8Backend) if int8 else (Attention, Backend)
    heads, kv_heads = block.heads // ranks, max(1, block.kv_heads // ranks)
    layer = module(heads, block.head_size, block.scale, kv_heads, attn_backend=backend, **settings)
    # vLLM frees the pages before this window. Unlike the constructor's argument, it also overrides a global window.
    layer.sliding_window = layer.impl.window = block.window
    return layer


class StrictForCausalLM(StrictModel):
    """The model class that vLLM loads under strict alignment."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        ranks, spec = Ranks(get_tp_group()), vllm_config.quant_config.spec
        exchange = (
            Exchange(Ranks(get_ep_group()), ranks) if vllm_config.parallel_config.data_parallel_size > 1 else None
        )
        super().__init__(vllm_config.model_config.hf_config, spec, ranks, exchange)
        self._vllm_config = vllm_config
        attention = self.description.body.attention
        self._places = {block.layer: place for place, block in enumerate(attention)}
        self.attention = nn.ModuleList(attention_layer(block, ranks.size, vllm_config) for block in attention)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """Maps a flat batch's ids and positions, both [tokens], to its last hidden states, [tokens, width]."""
        if self._vllm_config.speculative_config and self._vllm_config.scheduler_config.async_scheduling:
            input_ids.clamp_(min=0)  # a row that was reserved for a draft may have -1
        embeddings = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        context = get_forward_context()
        # There is no metadata while vLLM measures memory, nor on an idle data-parallel rank outside a graph.
        batch = (context.attn_metadata or {}).get(self.attention[0].layer_name)
        if exchange := self._held.exchange:
            counts = context.dp_metadata.num_tokens_across_dp_cpu.tolist()
            exchange.capacity = data_parallel.capacity(self._vllm_config, counts)
            if batch and (tokens := len(batch.slots)) < len(embeddings):
                # vLLM has padded the batch for a graph, which another rank's larger batch then ruled out.
                hidden = self.decode(embeddings[:tokens], positions[:tokens], self._attend, batch.slots)
                return nn.functional.pad(hidden, (0, 0, 0, len(embeddings) - tokens))
        slots = batch.slots if batch and len(batch.slots) == len(embeddings) else None
        return self.decode(embeddings, positions, self._attend, slots)

    def _attend(
        self, block: Any, q: Tensor, k: Tensor, v: Tensor, rotation: Any, sinks: Tensor | None = None
    ) -> Tensor:
        layer: Any = self.attention[self._places[block.layer]]
        layer.impl.rotation, layer.impl.sinks = rotation, sinks
        return layer(q, k, v)
