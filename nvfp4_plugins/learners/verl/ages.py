"""Computes each response token's age: the number of syncs between the weights that sampled it and the learner's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...plugins.hookspecs import UNKNOWN_AGE
from .batches import fetch, store
from .hooked import AGES
from .requests import Request


def token_ages(requests: Sequence[Request], prompt: int, response: int, version: int) -> Tensor:
    """Returns the ages as int64 [response], with UNKNOWN_AGE where no request covers a token.

    If an agent loop has used one request id for several contexts, a position gets the oldest age among them.
    """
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
