"""Describes a padded, packed or cached transformers batch as flat sequences for strict attention."""

from typing import Any

import torch
from torch import Tensor

from ..errors import SettingError
from ..sequences import Sequences


def find_sequences(
    tokens: Tensor, mask: Tensor | None, position_ids: Tensor | None, cache: Any, caches: bool = False
) -> Sequences:
    """Finds the sequences in `tokens` [batch, length, ...]. Their keys are the cached and the new tokens, flattened.

    `caches` says whether this pass fills a cache, even a new one. Raises SettingError for a static cache, and for a
    mask that has holes or the wrong shape.
    """
    (batch, length), device = tokens.shape[:2], tokens.device
    total = length + (0 if cache is None else int(cache.get_seq_length()))
    if getattr(cache, "is_compileable", False):
        raise SettingError("strict alignment needs transformers' default, dynamic cache")
    if mask is not None and mask.shape != (batch, total):
        raise SettingError(f"strict alignment needs an attention_mask of {(batch, total)}, not {tuple(mask.shape)}")
    real = torch.ones(batch, total, dtype=torch.bool, device=device) if mask is None else mask.bool()
    edges = torch.ones_like(real)
    edges[:, 1:] = real[:, 1:] != real[:, :-1]
    if ((edges & real).sum(1) > 1).any() or (total > length and not real[:, -1].all()):
        raise SettingError("strict alignment needs an attention_mask without holes: pad on the left or the right only")

    if total > length:
        counts, rows = real.sum(1), torch.arange(batch + 1, device=device)
        return Sequences((rows * length).int(), counts.int(), (rows[1:] * total - counts).int(), length)
    # A run of padding is a sequence of its own. Without a mask, a jump in the positions starts a packed one.
    # With a cache transformers attends across a jump, and only its FlashAttention sees a restart at 0.
    if mask is None and position_ids is not None:
        edges[:, 1:] |= position_ids[:, 1:] == 0 if caches else position_ids.diff() != 1
    starts = torch.nn.functional.pad(edges.flatten(), (0, 1), value=True).nonzero().flatten().int()
    return Sequences(starts, starts.diff(), starts[:-1], int(starts.diff().max()))
