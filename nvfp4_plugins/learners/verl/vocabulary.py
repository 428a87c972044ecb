"""verl has vLLM hide the ids that the tokenizer lacks. A learner that kept them would score another distribution."""

from typing import Any

from torch import Tensor
from verl.workers.rollout.utils import get_vision_placeholder_token_ids

from .job import current_job

_HIDDEN = -(2.0**14)
"""Its probability is 0 at any usable temperature. With -inf, verl's entropy would be NaN."""


def sampled_ids(model_config: Any) -> int | None:
    """How many ids the sampler draws from, if it hides the others. Counting takes a tenth of a second, so keep it."""
    return len(model_config.tokenizer) if current_job().masks_vocabulary else None


def banned_ids(model_config: Any) -> list[int]:
    """The sampler also hides a multimodal model's placeholders for images and videos."""
    return get_vision_placeholder_token_ids(model_config.processor) if current_job().masks_vocabulary else []


def ids_to_keep(model_config: Any, role: str) -> int | None:
    """`sampled_ids` for a learner that scores with verl's own code, if it should and can hide the others."""
    # Without a plugin that changes the model, verl's numbers stay as they are.
    if not current_job().plugins.implement("replace_experts") or (limit := sampled_ids(model_config)) is None:
        return None
    if not model_config.use_fused_kernels:
        return limit
    if role == "actor" and limit < model_config.hf_config.get_text_config().vocab_size:
        cost = "verl's fused kernels cannot hide the ids that the tokenizer lacks, as the sampler does"
        print(f"nvfp4: {cost}. To take that out of the gap, set actor_rollout_ref.model.use_fused_kernels=False")
    return None


def hide_beyond(logits: Tensor, limit: int, first: int = 0) -> None:
    """In place, on logits that start at id `first`. Their gradient is 0 anyway, so autograd need not know."""
    logits.detach()[..., max(0, limit - first) :] = _HIDDEN
