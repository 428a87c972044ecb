"""Measures the gap between the learner's and the sampler's log-probabilities, and decides when it is a fault."""

import math
import statistics
from collections import deque

from ..errors import GapError
from ..spec import FIELDS, ExecutionSpec
from .hookspecs import UNKNOWN_AGE, Rollout

_JUMP = 5.0
"""The mean gap is reported as a jump when it exceeds its recent median by this factor."""
_NOISE = 1e-3
"""A mean gap below this many nats is never reported as a jump."""
_OLDEST = 4
_DEFAULT = ExecutionSpec()
_EDITED_CONTEXT = (
    "an edited context: the agent loop trains on other tokens than the sampler saw (text that it tokenized again, "
    "trimmed or replaced), or samples with settings of its own"
)
_STALE_STATE = "sampler state that outlived the sync (a prefix cache, or a tensor lost in sleep)"


def gap_metrics(rollout: Rollout) -> dict[str, float]:
    """Returns statistics of the gap over the tokens that were sampled with the learner's current weights."""
    difference = (rollout.learner_logprobs.double() - rollout.sampler_logprobs.double())[rollout.current]
    if not len(difference):
        return {"compared_tokens": 0}
    gap, ratio, (low, high) = difference.abs(), difference.exp(), rollout.clip_range
    return {
        "logprob_gap_mean": gap.mean().item(),
        "logprob_gap_p99": gap.kthvalue(-(-99 * len(gap) // 100)).values.item(),
        "logprob_gap_max": gap.max().item(),
        "compared_tokens": len(gap),
        "compared_share": rollout.share,
        "outside_clip_fraction": (~((ratio >= low) & (ratio <= high))).double().mean().item(),
    }


def staleness_metrics(rollout: Rollout) -> dict[str, float]:
    """Returns the count and mean gap of the tokens sampled with older weights, grouped by the weights' age."""
    if rollout.ages is None:
        return {}
    ages = rollout.ages[rollout.mask].clamp(max=_OLDEST)
    gaps = (rollout.learner_logprobs - rollout.sampler_logprobs)[rollout.mask].abs()
    metrics: dict[str, float] = {}
    for age in (*range(1, _OLDEST + 1), UNKNOWN_AGE):
        name = {_OLDEST: f"{_OLDEST}_or_more", UNKNOWN_AGE: "unknown"}.get(age, age)
        own = gaps[ages == age]
        metrics[f"stale_tokens_age_{name}"] = len(own)
        if len(own):
            metrics[f"stale_gap_mean_age_{name}"] = own.mean().item()
    return metrics


def find_fault(rollout: Rollout, spec: ExecutionSpec, cause: str) -> GapError | None:
    """Returns an error that names the first current token whose two log-probabilities differ, or None if none do."""
    current = rollout.current
    differs = (rollout.learner_logprobs != rollout.sampler_logprobs) & current
    if not differs.any():
        return None
    sequence, token = differs.nonzero()[0].tolist()
    learner, sampler = (side[sequence, token].item() for side in (rollout.learner_logprobs, rollout.sampler_logprobs))
    rule = "alignment is strict" if spec.alignment == "strict" else "on_gap=stop is set"
    share = f" (a random {rollout.share:.0%} of the step's)" if rollout.share < 1 else ""
    which = "" if rollout.ages is None else " with the learner's weights"
    changed = (f"{name}={getattr(spec, name)}" for name in FIELDS if getattr(spec, name) != getattr(_DEFAULT, name))
    return GapError(
        f"step {rollout.step}: {rule}, but {int(differs.sum())} of {int(current.sum())} tokens{which} differ, "
        f"in {int(differs.any(1).sum())} of {int(current.any(1).sum())} trajectories{share}, "
        f"first token {token} of sequence {sequence} (learner {learner!r}, sampler {sampler!r}). "
        f"The likely cause is {cause}. `--nvfp4 on_gap=warn` trains on",
        sequence,
        token,
        [f"--nvfp4={option}" for option in ("preset=default", *changed)],
    )


def likely_cause(custom_loop: bool) -> str:
    """Names the likely cause of a gap that no setting explains. The sync's checks have ruled out the weights."""
    return f"{_EDITED_CONTEXT}, or else {_STALE_STATE}" if custom_loop else f"{_STALE_STATE}, or a faulty kernel"


class GapHistory:
    """Keeps the mean gap of recent steps, to detect a sudden jump."""

    def __init__(self) -> None:
        self._means: deque[float] = deque(maxlen=20)

    def report(self, step: int, mean: float, cause: str) -> str | None:
        """Records a step's mean gap. Returns a warning if it has jumped or is not finite, and otherwise None."""
        if not math.isfinite(mean):
            return f"step {step}: the mean gap is {mean}, likely from an overflow in one side's activations"
        usual = statistics.median(self._means) if self._means else None
        self._means.append(mean)
        if usual is None or mean <= max(_JUMP * usual, _NOISE):
            return None
        why = f"unless the policy is collapsing, the likely cause is {cause}"
        return f"step {step}: after the last sync the mean gap jumped from {usual:.3g} to {mean:.3g} nats; {why}"
