"""The strict model as an SGLang model, with its attention over SGLang's paged cache."""

import itertools
from typing import Any

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.distributed import get_tp_group
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.logits_processor import LogitsProcessor
from torch import Tensor

from ... import record
from ...decoder.blocks import DeltaNet, LatentAttention
from ...operands import DeltaWeights, KvCache
from ...ops import strict as ops
from ...ops.delta_net import delta_net
from ...ops.latent import paged_latent_attention
from ...pages import codes_and_scales, stored_head_size
from ...ranks import Ranks
from ...sequences import Sequences
from ..exchange import Exchange
from ..strict import StrictModel
from .delta_net import layer_cache, state_slots, use_pages
from .runner import get_runner
from .windows import window_slots


class Backend(AttentionBackend):
    """An attention backend that prepares no metadata, as the model finds its pages itself, inside the CUDA graph."""

    def _nothing(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __init__ = init_forward_metadata = init_cuda_graph_state = _nothing
    init_forward_metadata_out_graph = init_forward_metadata_capture_cuda_graph = (
        init_forward_metadata_replay_cuda_graph
    ) = _nothing

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1


class _Logits(LogitsProcessor):
    def _compute_lm_head(
        self, hidden_states: Tensor, lm_head: StrictModel, *unused: Any, out: Tensor | None = None
    ) -> Tensor:
        logits = lm_head.compute_logits(hidden_states)
        return logits if out is None else out.copy_(logits)


def _sequences(batch: Any, first_slots: Tensor, page: int) -> Sequences:
    counts, pages = batch.seq_lens.int(), (first_slots // page).int()
    if batch.forward_mode.is_decode():
        return Sequences(torch.arange(len(counts) + 1, dtype=torch.int32, device=counts.device), counts, pages, 1)
    lengths = batch.extend_seq_lens_cpu
    return Sequences(counts.new_tensor([0, *itertools.accumulate(lengths)]), counts, pages, max(lengths))


class StrictForCausalLM(StrictModel):
    """The model class that SGLang loads under strict alignment."""

    def __init__(
        self, config: Any, quant_config: Any, ranks: Ranks | None = None, exchange: Exchange | None = None
    ) -> None:
        spec = record.read_record(getattr(config, record.KEY))
        super().__init__(config, spec, ranks or Ranks(get_tp_group()), exchange)
        self.logits_processor = _Logits(config.get_text_config(), skip_all_gather=True)
        body = self.description.body
        self._attention = body.attention[0]
        self._head_size, self._delta_nets = self._attention.head_size, body.mixers(DeltaNet)
        self._has_codes = self.manifest.spec.kv_cache == "int8"
        self.stored_head_size = stored_head_size(self._head_size) if self._has_codes else self._head_size

    def shape_cache(self, runner: Any) -> None:
        """Sets the cache's dimensions in SGLang's config. Call it after loading, before SGLang allocates its pool."""
        config, block = runner.model_config, self._attention
        config.head_dim = config.v_head_dim = config.swa_head_dim = config.swa_v_head_dim = self.stored_head_size
        if isinstance(block, LatentAttention):
            config.kv_lora_rank, config.qk_rope_head_dim = block.rank, block.rotated_size
            config.attention_arch, runner.use_mla_backend = AttentionArch.MLA, True
        if self._delta_nets:
            use_pages(config.hf_config.get_text_config(), self.description.body, self._ranks.size)

    def _pages(self, buffers: tuple[Tensor, Tensor], page: int) -> KvCache:
        """Views SGLang's key and value buffers, each [slots, heads, stored head size], as a paged cache."""
        if not self._has_codes:
            return KvCache(*(buffer.unflatten(0, (-1, page)) for buffer in buffers))
        (keys, key_scales), (values, value_scales) = (
            codes_and_scales(buffer.view(-1, buffer.shape[1], page * self.stored_head_size), self._head_size)
            for buffer in buffers
        )
        return KvCache(keys, values, key_scales, value_scales)

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any) -> Any:
        """Runs a flat batch of ids and positions, both [tokens], and returns SGLang's `LogitsProcessorOutput`."""
        runner = get_runner()
        first_slots = runner.req_to_token_pool.req_to_token[:, :: runner.page_size][forward_batch.req_pool_indices]
        slots, sequences = forward_batch.out_cache_loc, _sequences(forward_batch, first_slots, runner.page_size)
        in_window = slots, sequences
        if (moved := window_slots()) is not None:
            in_window = moved[slots], _sequences(forward_batch, moved[first_slots], runner.page_size)

        def attend(block: Any, q: Tensor, k: Tensor, v: Tensor, rotation: Any, sinks: Tensor | None = None) -> Tensor:
            if isinstance(block, LatentAttention):
                pages = runner.token_to_kv_pool.get_key_buffer(block.layer).view(-1, runner.page_size, k.shape[1])
                out = q.new_empty(*q.shape[:2], block.value_size)
                paged_latent_attention(q, k, v, pages, slots, sequences, block.scale, out, rotation)
                return out
            cache = self._pages(runner.token_to_kv_pool.get_kv_buffer(block.layer), runner.page_size)
            out, place = q.new_empty(q.shape), in_window if block.window else (slots, sequences)
            ops.paged_attention(q, k, v, cache, *place, block.scale, out, rotation, window=block.window, sinks=sinks)
            return out

        states = state_slots(runner.req_to_token_pool, forward_batch) if self._delta_nets else slots

        def recur(block: DeltaNet, x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights) -> Tensor:
            cache = layer_cache(runner.req_to_token_pool, block.layer, states)
            return delta_net(x, a, b, weights, block.head_size, sequences, cache)

        hidden = self.decode(self.embed_input_ids(input_ids), positions, attend, recurrence=recur)
        return self.logits_processor(input_ids, hidden, self, forward_batch)
