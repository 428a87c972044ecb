"""Groups of arguments that an operation, its kernel and its reference share."""

from typing import NamedTuple

from torch import Tensor


class SigmoidScores(NamedTuple):
    """Makes a router score each expert by the sigmoid of its FP32 logit, in place of a softmax."""

    bias: Tensor | None
    """FP32 [experts], added to the scores for the choice but not for the weights."""
    groups: int
    top_groups: int
    """Only this many groups of consecutive experts may be chosen from: those whose two best scores add up highest."""
    scale: float
    """Of the weights, after they are renormalized."""


class Rotation(NamedTuple):
    """What happens to queries and keys on their way into paged attention: a norm of each head, if any, then RoPE."""

    cos: Tensor
    sin: Tensor
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0


class KvCache(NamedTuple):
    """One layer's paged cache. Keys and values are [pages, page size, heads, size] with equal strides.

    They are BF16, or int8 with BF16 scales of [pages, page size, heads], as `reference.kv_cache` defines them.
    """

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
