"""A few short requests that check the sampler when no token of a rollout has the learner's weights."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .scored import Scored

PROMPT_TOKENS, RESPONSE_TOKENS = 576, 32
"""The prompt is longer than one of attention's segments."""


class Answer(NamedTuple):
    prompt: list[int]
    response: list[int]
    logprobs: list[float]

    def scored(self, learner: Tensor) -> Scored:
        prompt, response = torch.tensor(self.prompt), torch.tensor(self.response)
        mask, ages = torch.ones_like(response), torch.zeros_like(response)
        return Scored(prompt, response, mask, torch.tensor(self.logprobs), learner.float().cpu(), ages)


def text_ids(tokenizer: Any) -> list[int]:
    return sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids))


def make_prompt(ids: Sequence[int], length: int, step: int, sampler: int) -> list[int]:
    """Random tokens. The first half is the same at every step, so a prefix cache that outlives a sync shows."""
    first, second = random.Random(sampler), random.Random(f"{step} {sampler}")
    return first.choices(ids, k=length // 2) + second.choices(ids, k=length - length // 2)


def repeated(answers: Sequence[Answer], ranks: int) -> list[Answer]:
    """Fills the list up, so that every rank of the learner scores the same number."""
    return [answers[index % len(answers)] for index in range(-(-len(answers) // ranks) * ranks)]
