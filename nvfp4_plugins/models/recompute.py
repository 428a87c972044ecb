"""Keeps attention's outputs under activation checkpointing, where memory allows, so that it is not recomputed."""

from typing import Any

import torch
from torch import Tensor

from ..decoder.blocks import Attention, LatentAttention
from ..ops import strict as ops
from ..ops.latent import latent_attention_and_lse
from ..sequences import Sequences

SHARE_OF_SPARE_MEMORY = 1 / 4


class KeptAttention:
    """Attention for one forward pass of a model. The second call for a layer is its recomputation."""

    def __init__(self, model: Any, sequences: Sequences, recomputes: bool | None = None) -> None:
        """`recomputes` says whether layers are checkpointed. By default it is read from the transformers model."""
        recomputes = model.base_model.gradient_checkpointing if recomputes is None else recomputes
        recomputes = recomputes and model.training and torch.is_grad_enabled()
        self.sequences, self._room = sequences, _room(sequences.key_counts.device) if recomputes else 0
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, block: Attention | LatentAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        """For latent attention, `k` is the latent and `v` the weight that expands it."""
        known = self._kept.pop(block.layer, None)
        if isinstance(block, LatentAttention):
            out, lse = latent_attention_and_lse(q, k, v, self.sequences, block.scale, known)
        else:
            out, lse = ops.attention_and_lse(
                q, k, v, self.sequences, block.scale, known, window=block.window, sinks=sinks
            )
        if known is not None:
            self._room = 0
        elif out.nbytes + lse.nbytes <= self._room:
            self._room -= out.nbytes + lse.nbytes
            self._kept[block.layer] = out.detach(), lse
        return out


def _room(device: torch.device) -> float:
    """Returns the bytes that may be kept: a share of the GPU memory that was free even at this process's peak."""
    if device.type != "cuda":
        return float("inf")
    usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return SHARE_OF_SPARE_MEMORY * (usable - torch.cuda.max_memory_allocated(device))
