"""Binds the decoder to a transformers model, in place, and scores tokens with it.

The model keeps its parameters, its loop over the layers, its cache and its output classes. Each described module gets
its forward from `forwards.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..decoder import forward
from ..decoder.blocks import Attention, Description
from ..decoder.obstacles import described_modules
from ..ops import strict as ops
from .forwards import FORWARDS, bind, child
from .scoring import score_hidden


@torch.compiler.disable
def _check_head(model: Any, inputs: Any = ()) -> None:
    child(model, model.nvfp4_description.head)


def install(model: Any, description: Description, int8_cache: bool = False) -> None:
    """Makes a model, or a base model, run the decoder. `obstacles.in_model` must have found nothing in it."""
    for path, block in described_modules(description, model).items():
        if type(block) in FORWARDS:
            bind(model.get_submodule(path), block)
        if isinstance(block, Attention):
            model.get_submodule(path).nvfp4_int8_cache = int8_cache
    if model.base_model is not model:
        model.nvfp4_description = description
        model.register_forward_pre_hook(_check_head)


def is_installed(model: Any) -> bool:
    """Whether the model runs the strict decoder."""
    return hasattr(model.base_model, "nvfp4_block")


def remove(model: Any) -> None:
    """Undoes `install`, if it was done."""
    for module in model.modules():
        if vars(module).pop("nvfp4_block", None):
            del module.forward
            vars(module).pop("nvfp4_int8_cache", None)
    vars(model).pop("nvfp4_description", None)
    for key in [key for key, hook in model._forward_pre_hooks.items() if hook is _check_head]:
        del model._forward_pre_hooks[key]


def logits(model: Any, hidden: Tensor) -> Tensor:
    """Computes a strict model's logits [..., vocabulary] from its last hidden states [..., width]."""
    description = model.nvfp4_description
    return forward.divided(child(model, description.head)(hidden), description.logits_divisor)


def score(
    model: Any,
    labels: Tensor,
    temperature: float,
    limit: int | None = None,
    *,
    recompute: bool = False,
    banned: Sequence[int] = (),
    scorer: Callable[..., tuple[Tensor, Tensor]] = ops.score,
    **inputs: Any,
) -> tuple[Tensor, Tensor]:
    """Runs the model on `inputs`, and returns the log-probabilities of `labels` [batch, length] and the entropies.

    The log-probabilities equal a strict sampler's. Ids from `limit` on are masked, as are those in `banned`. With
    `recompute` the logits are not kept for the backward pass. `scorer` replaces `ops.score`, for instance when the
    sampler uses top-k or top-p.
    """
    description = model.nvfp4_description
    options: dict[str, Any] = {"recompute": recompute, "banned": banned, "scorer": scorer}
    whole = functools.partial(score_hidden, description, labels, temperature, limit, **options)
    return child(model, description.head)(model.base_model(**inputs, use_cache=False).last_hidden_state, whole)
