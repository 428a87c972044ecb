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


class Clamp(NamedTuple):
    """gpt-oss's SwiGLU, `gate * sigmoid(alpha * gate) * (up + 1)`, with gate and the magnitude of up cut at `limit`."""

    alpha: float
    limit: float


class ExpertExtras(NamedTuple):
    """What an expert layer may have beyond its two weights. It has both biases or neither."""

    gate_up_bias: Tensor | None = None
    """[experts, 2I]: all of gate's, and then all of up's."""
    down_bias: Tensor | None = None
    """[experts, H]"""
    clamp: Clamp | None = None


NO_EXTRAS = ExpertExtras()


class Rotation(NamedTuple):
    """What happens to queries and keys on their way into paged attention: a norm of each head, if any, then RoPE."""

    cos: Tensor
    sin: Tensor
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0


class LatentRotation(NamedTuple):
    """What happens on the way into a latent cache: the latent's norm, and RoPE on the ends of queries and key."""

    cos: Tensor
    sin: Tensor
    interleaved: bool
    """Whether RoPE pairs neighbours. They come out as two halves either way."""
    norm: Tensor
    eps: float


class KvCache(NamedTuple):
    """One layer's paged cache. Keys and values are [pages, page size, heads, size] with equal strides.

    They are BF16, or int8 with BF16 scales of [pages, page size, heads], as `reference.kv_cache` defines them.
    """

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


DELTA_CHUNK = 64
"""A delta net's kernels work on this many tokens at a time, counted from the sequence's start."""


class DeltaWeights(NamedTuple):
    """The BF16 parameters of a gated delta net's heads, or of one rank's share of them."""

    taps: Tensor
    """[channels, taps]. The channels are the key heads' queries, then their keys, and then the heads' values."""
    log_rates: Tensor
    """[heads]"""
    step_biases: Tensor
    """[heads]"""


class DeltaCache(NamedTuple):
    """What one gated delta net remembers of each sequence. A sequence that starts reads none of it."""

    pages: Tensor
    """BF16 [pages, `delta_page_size`], with any stride between the pages. The bytes are the backend's own."""
    slots: Tensor
    """int32 [sequences]: each one's page, or -1 if it need not be remembered."""


def delta_head_page_size(size: int) -> int:
    """In BF16 values: the FP32 state, and a chunk's FP32 decays, keys, residuals and triangular inverse."""
    return 2 * size * size + DELTA_CHUNK * (2 + 2 * size + DELTA_CHUNK)


def delta_page_size(heads: int, size: int, channels: int, taps: int) -> int:
    """In BF16 values: each head's part, and then the convolution's last inputs."""
    return heads * delta_head_page_size(size) + taps * channels
