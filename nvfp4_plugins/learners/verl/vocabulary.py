"""Masks in the learner the token ids that verl has vLLM mask, so that both sides have the same distribution."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from verl.workers.rollout.utils import get_vision_placeholder_token_ids

from ... import log
from .job import current_job

_HIDDEN = -(2.0**14)
"""The logit of a masked id. Its probability is 0 at any usable temperature, and -inf would make verl's entropy NaN."""


def sampled_ids(model_config: Any) -> int | None:
    """Returns how many ids the sampler draws from, or None if it masks none. This is slow, so keep the result."""
    return len(model_config.tokenizer) if current_job().masks_vocabulary else None


def banned_ids(model_config: Any) -> list[int]:
    """Returns the ids of a multimodal model's image and video placeholders, if the sampler masks them."""
    return get_vision_placeholder_token_ids(model_config.processor) if current_job().masks_vocabulary else []


def ids_to_keep(model_config: Any, role: str) -> int | None:
    """Returns `sampled_ids` for a learner that scores with verl's own code, or None if that cannot or need not mask."""
    # Without a plugin that changes the model, verl's numbers stay as they are.
    if not current_job().plugins.implement("replace_experts") or (limit := sampled_ids(model_config)) is None:
        return None
    if not model_config.use_fused_kernels:
        return limit
    if role == "actor" and limit < model_config.hf_config.get_text_config().vocab_size:
        cost = "verl's fused kernels cannot hide the ids that the tokenizer lacks, as the sampler does"
        remedy = "To take that out of the gap, set actor_rollout_ref.model.use_fused_kernels=False"
        log.warn(f"{cost}. {remedy}", stderr=False)
    return None


def hide_ids(logits: Tensor, limit: int, banned: Sequence[int], first: int = 0) -> None:
    """Masks the ids from `limit` on and those in `banned`, in place, in logits [..., ids] that start at id `first`.

    This bypasses autograd, which is safe because a masked logit's gradient is 0 anyway.
    """
    logits.detach()[..., max(0, limit - first) :] = _HIDDEN
    for column in (one - first for one in banned if 0 <= one - first < logits.shape[-1]):
        logits.detach()[..., column] = _HIDDEN
