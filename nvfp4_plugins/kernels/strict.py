"""The kernels of strict alignment, under the names of their twins in `reference.strict`."""

from .attention import attention, attention_backward, paged_attention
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
