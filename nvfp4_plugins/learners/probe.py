"""The probe: a few short requests that check the gap when no token of a rollout has the learner's current weights."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .scored import Scored

PROMPT_TOKENS, RESPONSE_TOKENS = 576, 32
"""The prompt is long enough to span more than one of the attention kernel's segments."""


class Answer(NamedTuple):
    """The sampler's answer to a probe request, with a log-probability for each response token."""

    prompt: list[int]
    response: list[int]
    logprobs: list[float]

    def scored(self, learner: Tensor) -> Scored:
        """Pairs the answer with the learner's log-probabilities, [response length]."""
        prompt, response = torch.tensor(self.prompt), torch.tensor(self.response)
        mask, ages = torch.ones_like(response), torch.zeros_like(response)
        return Scored(prompt, response, mask, torch.tensor(self.logprobs), learner.float().cpu(), ages)


def text_ids(tokenizer: Any) -> list[int]:
    """Returns the tokenizer's ids without those of special tokens."""
    return sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids))


def make_prompt(ids: Sequence[int], length: int, step: int, sampler: int) -> list[int]:
    """Returns random tokens. The first half is the same at every step, which exposes a stale prefix cache."""
    first, second = random.Random(sampler), random.Random(f"{step} {sampler}")
    return first.choices(ids, k=length // 2) + second.choices(ids, k=length - length // 2)


def repeated(answers: Sequence[Answer], ranks: int) -> list[Answer]:
    """Repeats answers until their number is a multiple of `ranks`, so that every learner rank scores as many."""
    return [answers[index % len(answers)] for index in range(-(-len(answers) // ranks) * ranks)]
