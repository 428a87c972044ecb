"""Keeps a strict delta net's state in SGLang's Mamba state pool, which SGLang allocates and assigns to requests."""

import dataclasses
import functools
import pkgutil
from typing import Any

import torch
from torch import Tensor

from ... import record
from ...decoder.blocks import Attention, Body, DeltaNet
from ...errors import SettingError
from ...operands import DeltaCache
from ...patch_points import wraps
from . import patch_points


def use_pages(config: Any, body: Body, ranks: int) -> None:
    """Makes this process's pool hold one BF16 page in place of each recurrent state. `config` is the text config.

    Raises `SettingError` if SGLang has no state pool for the model.
    """
    if not hasattr(kind := type(config), "mamba2_cache_params"):
        raise SettingError(f"this SGLang has no pool of states for {config.model_type}: use vLLM")
    # SGLang derives these from `full_attention_interval`, which a checkpoint that transformers saved may lack.
    kind.linear_layer_ids = [block.layer for block in body.mixers(DeltaNet)]
    kind.full_attention_layer_ids = [block.layer for block in body.mixers(Attention)]
    stock = config.mamba2_cache_params
    shape = dataclasses.replace(stock.shape, temporal=(1, 1, body.mixers(DeltaNet)[0].page_size(ranks)))
    dtype = dataclasses.replace(stock.dtype, temporal=torch.bfloat16)
    kind.mamba2_cache_params = dataclasses.replace(stock, shape=shape, dtype=dtype)
    _keep_our_backend()


@functools.cache
def _keep_our_backend() -> None:
    """Stops SGLang from wrapping our attention backend in the one for its own delta net."""
    wraps(pkgutil.resolve_name(patch_points.names().backend_setup), "attn_backend_wrapper")(_unwrapped)


def _unwrapped(wrap: Any, runner: Any, backend: Any) -> Any:
    return backend


@functools.cache
def refuse_images() -> None:
    """Makes a strict engine refuse requests with media. SGLang would drop the images and answer from the text."""
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    @wraps(TokenizerManager, "_tokenize_one_request")
    def tokenize(own: Any, manager: Any, request: Any, *arguments: Any, **keywords: Any) -> Any:
        if manager.model_config.hf_config.architectures == [record.STRICT_ARCHITECTURE] and request.contains_mm_input():
            raise SettingError("strict alignment runs text only, and the request has media: use alignment=experts")
        return own(manager, request, *arguments, **keywords)


def state_slots(requests: Any, batch: Any) -> Tensor:
    """Returns each sequence's page in the pool of `requests`, as int32 [sequences], with -1 for graph padding."""
    slots = requests.get_mamba_indices(batch.req_pool_indices).int()
    # Padding may name a live request, but it writes its keys to the reserved slot 0.
    return torch.where(batch.out_cache_loc > 0, slots, -1) if batch.forward_mode.is_decode() else slots


def layer_cache(requests: Any, layer: int, slots: Tensor) -> DeltaCache:
    """Returns a layer's pages in the pool of `requests`, with the `slots` from `state_slots`."""
    return DeltaCache(requests.mamba_pool.mamba2_layer_cache(requests.mamba_map[layer]).temporal[:, 0, 0], slots)
