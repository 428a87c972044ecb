"""The kernels of strict alignment, under the names of their twins in `reference.strict`."""

import torch
from torch import Tensor

from ..sequences import Sequences
from .attention import attention, paged_attention
from .gemm import linear
from .kv_cache import as_cached
from .logprobs import log_softmax, score, score_backward
from .router import top_k
from .rowwise import rms_norm, rope, rotate_into_cache

__all__ = [
    "as_cached",
    "attention",
    "attention_backward",
    "linear",
    "log_softmax",
    "paged_attention",
    "rms_norm",
    "rope",
    "rotate_into_cache",
    "score",
    "score_backward",
    "top_k",
]


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients need not be invariant, so this is the FlashAttention kernel that ships with torch."""
    starts, longest = sequences.query_starts, sequences.longest_query
    no_seed = q.new_zeros(2, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward(
        grad, q, k, v, out, lse, starts, starts, longest, longest, 0.0, True, no_seed, no_seed[0], scale=scale
    )
