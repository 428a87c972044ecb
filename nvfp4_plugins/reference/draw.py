"""Sampling by the running sum of the softmax's fixed-point masses."""

from torch import Tensor

from .strict import log_softmax


def draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's sampled token, its log-probability and its rank, as `ops.draw.draw` describes."""
    terms = (logits - logits.amax(-1, keepdim=True)).double().exp_().float()
    running = (terms * float(1 << 43)).long().cumsum(-1)
    total = running[:, -1:]
    target = (uniforms[:, None] * total.double()).long().minimum(total - 1)
    # A row with a NaN has no such token. It gets a valid one, whose log-probability is NaN.
    tokens = (running <= target).sum(-1, keepdim=True).clamp(max=logits.shape[1] - 1)
    logprobs = log_softmax(logits)
    chosen = logprobs.gather(-1, tokens)
    return tokens[:, 0].int(), chosen[:, 0], (logprobs >= chosen).sum(-1)
