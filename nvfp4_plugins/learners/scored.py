"""Sequences with both sides' log-probabilities, on their way from a host's batches to the plugins."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import GapError
from ..plugins.hookspecs import Rollout

FORMAT_VERSION = 1


class Scored(NamedTuple):
    prompt: Tensor
    response: Tensor
    mask: Tensor
    sampler: Tensor
    learner: Tensor

    def differs(self) -> bool:
        return bool(((self.learner != self.sampler) & self.mask.bool()).any())

    def save(self, fault: GapError, checkpoint: Path) -> GapError:
        """As a prompts file for `nvfp4 diagnose`, whose prompt is the faulty token's context. Returns what to raise."""
        token, path = fault.token, checkpoint / "nvfp4_gap.jsonl"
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
        return GapError(f"{fault}. Saved the checkpoint of the weights before this step, and {path}")


def as_rollout(step: int, sequences: Sequence[Scored], clip_range: tuple[float, float]) -> Rollout:
    learner, sampler, mask = (
        pad_sequence([getattr(sequence, name) for sequence in sequences], batch_first=True)
        for name in ("learner", "sampler", "mask")
    )
    return Rollout(step, learner, sampler, mask.bool(), clip_range)
