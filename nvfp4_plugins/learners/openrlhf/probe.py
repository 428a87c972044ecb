"""The probe in OpenRLHF: one request to each engine, which the actor scores."""

import itertools
from typing import Any

import ray
import torch

from ..probe import PROMPT_TOKENS, RESPONSE_TOKENS, Answer, make_prompt, repeated, text_ids
from ..scored import Scored


class Probe:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._ids = trainer, text_ids(trainer.tokenizer)
        self._pending: list[Any] = []

    def send(self, step: int) -> None:
        """Call this right after a sync, so that the requests run before the next rollout's."""
        trainer, room = self._trainer, self._trainer.args.data.max_len
        tokens = min(RESPONSE_TOKENS, room // 2)
        self._pending = [
            engine.probe.remote(
                make_prompt(self._ids, min(PROMPT_TOKENS, room - tokens), step, index),
                tokens,
                trainer.args.rollout.temperature,
            )
            for index, engine in enumerate(trainer.vllm_engines)
        ]

    def collect(self) -> list[Answer]:
        """Call this before the next sync, which no request may run through."""
        answers, self._pending = ray.get(self._pending), []
        return answers

    def score(self, answers: list[Answer]) -> list[Scored]:
        """Call this before the actor's weights move."""
        group = self._trainer.actor_model_group
        rows = repeated(answers, len(group._actor_handlers))
        sequences = [torch.tensor([answer.prompt + answer.response]) for answer in rows]
        calls = group.async_run_method_batch(
            method_name="forward",
            sequences=sequences,
            action_mask=[torch.ones(1, len(answer.response), dtype=torch.long) for answer in rows],
            attention_mask=[torch.ones_like(sequence) for sequence in sequences],
        )
        return [answer.scored(own[0]) for answer, own in zip(answers, itertools.chain(*ray.get(calls)))]
