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


class Batch(NamedTuple):
    sequences: Sequences
    slots: Tensor


class Builder(AttentionMetadataBuilder):
    # vLLM updates the tensors below in place, so a captured graph sees each step's values.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        step, longest = common_attn_metadata, self.vllm_config.model_config.max_model_len
        if step.max_query_len > longest:
            # vLLM captures a graph with made-up sequences as long as the whole batch, which overrun its block table.
            step.seq_lens.clamp_(max=longest)
        sequences = Sequences(step.query_start_loc, step.seq_lens, step.block_table_tensor, step.max_query_len)
        return Batch(sequences, step.slot_mapping[: step.num_actual_tokens])


class Implementation(AttentionImpl):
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
        # From 0.29 the engine lays the cache out itself, as [pages, heads, page size, key and value].
        return KvCache(*cache.unbind(1) if cache.dim() == 5 else cache.transpose(1, 2).chunk(2, -1))


class Int8Implementation(Implementation):
    def pages(self, cache: Tensor) -> KvCache:
        if cache.dim() == 5:
            stored = cache.transpose(2, 3).view(len(cache), 2, cache.shape[3], -1)
        else:
            stored = cache.view(*cache.shape[:2], 2, -1).transpose(1, 2)
        codes, scales = codes_and_scales(stored, self.head_size)
        return KvCache(*codes.unbind(1), *scales.unbind(1))


class LatentImplementation(Implementation):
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
        """`k` is the latent, and `v` the weight that expands it."""
        if batch is None:
            return output.zero_()
        pages = cache.view(len(cache), -1, k.shape[1])
        paged_latent_attention(q, k, v, pages, batch.slots, batch.sequences, self.scale, output, self.rotation)
        return output


class Backend(AttentionBackend):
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
        """One head's keys of a block lie together."""
        if include_num_layers_dimension:
            raise NotImplementedError  # vLLM then keeps one cache per layer
        return 0, 1, 3, 2, 4


class LatentBackend(Backend):
    """To vLLM, a token's latent is one head's key and value, each of half its size."""

    @staticmethod
    def get_impl_cls() -> type[Implementation]:
        return LatentImplementation


class Int8Backend(Backend):
    @staticmethod
    def get_impl_cls() -> type[Implementation]:
        return Int8Implementation

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """vLLM sizes its pages by this, and so the number of tokens that its memory holds."""
        size = stored_head_size(spec.head_size)
        if hasattr(spec, "state_content_bytes"):
            return dataclasses.replace(spec, state_content_bytes=2 * size * spec.dtype.itemsize)
        return dataclasses.replace(spec, head_size=size, head_size_v=size)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """From 0.29. One head's part of a page must be contiguous."""
        from vllm.v1.kv_cache_layout import KVCacheLayout

        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC
