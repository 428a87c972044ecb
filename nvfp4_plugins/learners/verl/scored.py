"""Sequences with both sides' log-probabilities, on their way from verl's batches to the plugins."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...plugins.hookspecs import Rollout

FIELDS = ("prompts", "responses", "response_mask", "rollout_log_probs")
FORMAT_VERSION = 1


class Scored(NamedTuple):
    prompt: Tensor
    response: Tensor
    mask: Tensor
    sampler: Tensor
    learner: Tensor

    def differs(self) -> bool:
        return bool(((self.learner != self.sampler) & self.mask.bool()).any())

    def save(self, token: int, path: Path) -> None:
        """As a prompts file for `nvfp4 diagnose`, whose prompt is the context of that token."""
        line = {
            "version": FORMAT_VERSION,
            "prompt_token_ids": self.prompt.tolist() + self.response[:token].tolist(),
            "prompt_length": len(self.prompt),
            "continuation_token_ids": self.response[token:].tolist(),
            "learner_logprob": self.learner[token].item(),
            "sampler_logprob": self.sampler[token].item(),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(line) + "\n")


def read_scored(batch: Any, learner: Tensor) -> list[Scored]:
    """From a batch with FIELDS, and the learner's values for its responses."""
    columns = (tensor.detach().cpu().unbind() for tensor in (*(batch[field] for field in FIELDS), learner))
    # A view would be pickled with its whole batch.
    return [Scored(*(tensor.clone() for tensor in row)) for row in zip(*columns)]


def as_rollout(step: int, sequences: Sequence[Scored], clip_range: tuple[float, float]) -> Rollout:
    learner, sampler, mask = (
        pad_sequence([getattr(sequence, name) for sequence in sequences], batch_first=True)
        for name in ("learner", "sampler", "mask")
    )
    return Rollout(step, learner, sampler, mask.bool(), clip_range)
