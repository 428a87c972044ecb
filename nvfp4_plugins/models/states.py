"""Stores strict attention's keys and values, and the delta nets' states, in a transformers cache."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ..decoder.blocks import DeltaNet
from ..errors import SettingError
from ..operands import DeltaCache
from ..sequences import Sequences


def extend(cache: Any, layer: int, batch: int, k: Tensor, v: Tensor) -> list[Tensor]:
    """Appends k and v, [batch * tokens, heads, size], to a layer's cache, and returns its contents in that layout."""
    if layer < len(cache.layers) and getattr(cache.layers[layer], "is_sliding", False):
        # Attention's tiles count from a sequence's start, so the keys before the window must keep their places.
        if cache.layers[layer].get_seq_length():
            raise SettingError("strict alignment cannot follow a cache that another model filled: start a new one")
        cache.layers[layer] = DynamicLayer()
    new = (x.unflatten(0, (batch, -1)).transpose(1, 2) for x in (k, v))
    return [x.transpose(1, 2).flatten(0, 1) for x in cache.update(*new, layer)]


def _keys(cache: Any) -> Tensor | None:
    """Returns the first layer's keys. The cache replaces this tensor on any change, so it identifies the state."""
    return next((layer.keys for layer in cache.layers if getattr(layer, "keys", None) is not None), None)


def delta_cache(cache: Any, block: DeltaNet, sequences: Sequences, batch: int, length: int) -> DeltaCache:
    """Returns a delta net's cache, with one page for each batch row. The row's last sequence owns that page."""
    pages, ends = vars(cache).setdefault("nvfp4_pages", {}), sequences.query_starts[1:]
    if block.layer not in pages:
        pages[block.layer] = ends.new_zeros(batch, block.page_size(), dtype=torch.bfloat16)
    return DeltaCache(pages[block.layer], torch.where(ends % length == 0, ends // length - 1, -1))


def note_pass(cache: Any) -> None:
    """Records a hybrid model's cache after a forward pass, for `check_unchanged`. Any other object is ignored."""
    if not hasattr(cache, "nvfp4_pages") or (keys := _keys(cache)) is None:
        return
    cache.nvfp4_keys = keys
    for layer in cache.layers:
        if hasattr(layer, "cumulative_length_linear"):  # from transformers 5.27, this gives the cache's length
            layer.cumulative_length_linear.fill_(keys.shape[-2])


def check_unchanged(cache: Any) -> None:
    """Raises SettingError unless the cache is empty, or is exactly as the last forward pass left it."""
    if not cache.get_seq_length():
        vars(cache).pop("nvfp4_pages", None)
    elif getattr(cache, "nvfp4_keys", None) is not _keys(cache):
        raise SettingError(
            "a strict delta net cannot follow a cache that was reordered, cut or filled by another model, as in beam "
            "search and assisted decoding: sample, or convert the model with alignment=experts"
        )
