"""The probe in OpenRLHF: one request to each engine, which the actor scores."""

import itertools
from typing import Any

import ray
import torch

from ..probe import PROMPT_TOKENS, RESPONSE_TOKENS, Answer, make_prompt, repeated, text_ids
from ..scored import Scored


class Probe:
    """Checks the gap on extra requests, for steps whose rollouts all come from older weights."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._ids = trainer, text_ids(trainer.tokenizer)
        self._pending: list[Any] = []

    def send(self, step: int) -> None:
        """Sends one request to each engine. Call it right after a sync, so that they run before the next rollout."""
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
        """Waits for the answers. Call it before the next sync, which must not interrupt a request."""
        answers, self._pending = ray.get(self._pending), []
        return answers

    def score(self, answers: list[Answer]) -> list[Scored]:
        """Scores the answers with the actor. Call it before the actor's next update."""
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
