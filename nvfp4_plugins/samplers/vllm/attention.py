"""Strict attention as a vLLM backend, over vLLM's paged cache."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)

from ...errors import SettingError
from ...operands import KvCache
from ...ops import strict
from ...ops.latent import paged_latent_attention
from ...pages import codes_and_scales, stored_head_size
from ...sequences import KEY_TILE, Sequences
from .rows import Rows, as_rows


class Batch(NamedTuple):
    """The attention metadata of one step. `slots` [tokens] has each token's place in the cache."""

    sequences: Sequences
    slots: Tensor


class Builder(AttentionMetadataBuilder):
    """Builds a `Batch` from vLLM's common attention metadata. Without speculation it copies no tensor."""

    # vLLM updates the tensors below in place, so a captured graph sees each step's values.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rows = Rows(self.vllm_config.scheduler_config.max_num_seqs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        step, longest = common_attn_metadata, self.vllm_config.model_config.max_model_len
        if step.max_query_len > longest:
            # vLLM captures graphs with dummy sequences as long as the whole batch, which overrun its block table.
            step.seq_lens.clamp_(max=longest)
        sequences = Sequences(step.query_start_loc, step.seq_lens, step.block_table_tensor, step.max_query_len)
        if self.vllm_config.speculative_config and as_rows(
            self.vllm_config, step.max_query_len, step.num_actual_tokens
        ):
            sequences = self._rows.split(sequences, step.num_actual_tokens, step.query_start_loc_cpu.numpy().tobytes())
        return Batch(sequences, step.slot_mapping[: step.num_actual_tokens])


class Implementation(AttentionImpl):
    """Strict attention over a BF16 cache. Raises `SettingError` for ALiBi or a soft cap."""

    rotation: Any = None
    sinks: Tensor | None = None
    """The strict model sets these two before each call, as vLLM's attention layer passes no further arguments on."""

    def __init__(
        self,
        heads: int,
        size: int,
        scale: float,
        kv_heads: int,
        alibi: Any,
        window: Any,
        dtype: str,
        cap: Any,
        *rest: Any,
    ) -> None:
        if alibi or cap:
            raise SettingError("this attention backend has no ALiBi or soft cap")
        self.window = window
        self.num_heads, self.head_size, self.scale, self.kv_cache_dtype = heads, size, scale, dtype

    def forward(
        self,
        layer: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        batch: Batch | None,
        output: Tensor,
        **rest: Any,
    ) -> Tensor:
        """Caches k and v, and writes the attention of q into `output`. All four are [tokens, heads, head size]."""
        if batch is None:  # vLLM is measuring memory
            return output.zero_()
        pages = self.pages(cache)
        strict.paged_attention(
            q,
            k,
            v,
            pages,
            batch.slots,
            batch.sequences,
            self.scale,
            output,
            self.rotation,
            window=self.window,
            sinks=self.sinks,
        )
        return output

    def pages(self, cache: Tensor) -> KvCache:
        """Views one layer's cache tensor as a `KvCache`."""
        # From 0.29 the engine lays the cache out itself, as [pages, heads, page size, key and value].
        return KvCache(*cache.unbind(1) if cache.dim() == 5 else cache.transpose(1, 2).chunk(2, -1))


class Int8Implementation(Implementation):
    """Strict attention over an INT8 cache, whose codes and scales share the bytes of vLLM's BF16 pages."""

    def pages(self, cache: Tensor) -> KvCache:
        if cache.dim() == 5:
            stored = cache.transpose(2, 3).view(len(cache), 2, cache.shape[3], -1)
        else:
            stored = cache.view(*cache.shape[:2], 2, -1).transpose(1, 2)
        codes, scales = codes_and_scales(stored, self.head_size)
        return KvCache(*codes.unbind(1), *scales.unbind(1))


class LatentImplementation(Implementation):
    """Strict multi-head latent attention (MLA) over a cache of latents."""

    def forward(
        self,
        layer: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        batch: Batch | None,
        output: Tensor,
        **rest: Any,
    ) -> Tensor:
        """As the base class's, except that `k` is the latent and `v` is the weight that expands it."""
        if batch is None:
            return output.zero_()
        pages = cache.view(len(cache), -1, k.shape[1])
        paged_latent_attention(q, k, v, pages, batch.slots, batch.sequences, self.scale, output, self.rotation)
        return output


class Backend(AttentionBackend):
    """The attention backend for a BF16 cache."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Implementation]:
        return Implementation

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(KEY_TILE)]

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, 2, block_size, num_kv_heads, head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """Orders the cache's memory so that one head's keys in a block are contiguous."""
        if include_num_layers_dimension:
            raise NotImplementedError  # vLLM then keeps one cache per layer
        return 0, 1, 3, 2, 4


class LatentBackend(Backend):
    """The backend for latent attention. vLLM sees a token's latent as one head's key and value, each half its size."""

    @staticmethod
    def get_impl_cls() -> type[Implementation]:
        return LatentImplementation


class Int8Backend(Backend):
    """The attention backend for an INT8 cache."""

    @staticmethod
    def get_impl_cls() -> type[Implementation]:
        return Int8Implementation

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """Shrinks vLLM's cache spec to the size of an INT8 page, from which vLLM computes how many tokens fit."""
        size = stored_head_size(spec.head_size)
        if hasattr(spec, "state_content_bytes"):
            return dataclasses.replace(spec, state_content_bytes=2 * size * spec.dtype.itemsize)
        return dataclasses.replace(spec, head_size=size, head_size_v=size)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Returns the layouts in which one head's part of a page is contiguous. vLLM asks from 0.29 on."""
        from vllm.v1.kv_cache_layout import KVCacheLayout

        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC
