"""How many syncs lie between the weights that computed each response token and the learner's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...plugins.hookspecs import UNKNOWN_AGE
from .batches import fetch, store
from .hooked import AGES
from .requests import Request


def token_ages(requests: Sequence[Request], prompt: int, response: int, version: int) -> Tensor:
    """[response]. If a loop has used one id for several contexts, a position takes the oldest of their requests."""
    ages = torch.full((prompt + response,), UNKNOWN_AGE)
    for request in requests:
        if request.version is not None:
            ages[request.start : request.start + request.tokens].clamp_(min=version - request.version)
    return ages[prompt:]


def store_ages(batch: Any, requests: Sequence[Sequence[Request]], version: int) -> bool:
    """Adds the field AGES to the batch. Returns whether any sampled token has the weights of step `version`."""
    data = fetch(batch, "prompts", "response_mask")
    rows = zip(requests, data["prompts"].unbind(), masks := data["response_mask"].unbind(), strict=True)
    ages = [token_ages(own, len(prompt), len(mask), version) for own, prompt, mask in rows]
    data[AGES] = torch.nested.as_nested_tensor(ages, layout=torch.jagged)
    store(batch, data.select(AGES))
    return any(((own == 0) & mask.bool()).any() for own, mask in zip(ages, masks))
