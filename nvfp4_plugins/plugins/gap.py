"""Measures the log-probability gap during training, and says when it is a fault."""

import statistics
from collections import deque

import torch

from ..errors import GapError
from .hookspecs import Rollout

_JUMP = 5.0
"""How many times its recent median the mean gap must reach to be reported."""
_NOISE = 1e-3
"""In nats. A smaller gap is never called a jump."""


def gap_metrics(rollout: Rollout) -> dict[str, float]:
    difference = (rollout.learner_logprobs.double() - rollout.sampler_logprobs.double())[rollout.mask]
    if not len(difference):
        return {"compared_tokens": 0}
    gap, ratio, (low, high) = difference.abs(), difference.exp(), rollout.clip_range
    return {
        "logprob_gap_mean": gap.mean().item(),
        "logprob_gap_p99": gap.kthvalue(-(-99 * len(gap) // 100)).values.item(),
        "logprob_gap_max": gap.max().item(),
        "compared_tokens": len(gap),
        "outside_clip_fraction": (~((ratio >= low) & (ratio <= high))).double().mean().item(),
    }


def find_fault(rollout: Rollout) -> GapError | None:
    """The first token on which the two sides differ at all."""
    differing = torch.nonzero((rollout.learner_logprobs != rollout.sampler_logprobs) & rollout.mask)
    if not len(differing):
        return None
    sequence, token = differing[0].tolist()
    learner, sampler = (side[sequence, token].item() for side in (rollout.learner_logprobs, rollout.sampler_logprobs))
    return GapError(
        f"step {rollout.step}: alignment is strict, but {len(differing)} of {int(rollout.mask.sum())} tokens differ, "
        f"first token {token} of sequence {sequence} (learner {learner!r}, sampler {sampler!r}). "
        "Run `nvfp4 diagnose` to find the cause; `--nvfp4 on_gap=warn` trains on",
        sequence,
        token,
    )


class GapHistory:
    """Notices a mean gap far above its own recent values."""

    def __init__(self) -> None:
        self._means: deque[float] = deque(maxlen=20)

    def report(self, step: int, mean: float) -> str | None:
        usual = statistics.median(self._means) if self._means else None
        if mean == mean:
            self._means.append(mean)
        if usual is None or mean <= max(_JUMP * usual, _NOISE):
            return None
        cause = (
            "the weights passed the sync's checks, so the likely cause is sampler state that outlived the sync "
            "(a prefix cache, or a tensor lost in sleep), or else a policy that is collapsing"
            if mean == mean
            else "one side computes NaN, likely from an overflow in the activations"
        )
        return f"step {step}: after the last sync the mean gap jumped from {usual:.3g} to {mean:.3g} nats; {cause}"
