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
    """Multiplies the routing weights, after any renormalization."""


class Clamp(NamedTuple):
    """gpt-oss's SwiGLU, `gate * sigmoid(alpha * gate) * (up + 1)`, with gate and |up| clamped to at most `limit`."""

    alpha: float
    limit: float


class ExpertExtras(NamedTuple):
    """What an expert layer may have beyond its two weights. It has both biases or neither."""

    gate_up_bias: Tensor | None = None
    """[experts, 2I], with the gate projection's biases before the up projection's."""
    down_bias: Tensor | None = None
    """[experts, H]"""
    clamp: Clamp | None = None


NO_EXTRAS = ExpertExtras()


class Rotation(NamedTuple):
    """The steps that paged attention first applies to queries and keys: an optional RMSNorm per head, then RoPE."""

    cos: Tensor
    sin: Tensor
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0


class LatentRotation(NamedTuple):
    """The steps that paged latent attention applies first: the latent's RMSNorm, and RoPE on queries and key."""

    cos: Tensor
    sin: Tensor
    interleaved: bool
    """Whether RoPE pairs adjacent channels. The output is laid out as two halves either way."""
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
    """One gated delta net's recurrent state for each sequence. A new sequence ignores what its page holds."""

    pages: Tensor
    """BF16 [pages, `delta_page_size`], with any stride between pages. The backend defines the layout of a page."""
    slots: Tensor
    """int32 [sequences]: the page of each sequence, or -1 if its state need not be kept."""


def delta_head_page_size(size: int) -> int:
    """Returns one head's size in a page, counted in BF16 values.

    It holds the FP32 state, and a chunk's FP32 decays, keys, residuals and triangular inverse.
    """
    return 2 * size * size + DELTA_CHUNK * (2 + 2 * size + DELTA_CHUNK)


def delta_page_size(heads: int, size: int, channels: int, taps: int) -> int:
    """Returns a page's size in BF16 values: all heads, followed by the convolution's last inputs."""
    return heads * delta_head_page_size(size) + taps * channels
