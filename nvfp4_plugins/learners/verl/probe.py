"""The probe in verl: one request to each of the sampler's replicas, which the actor scores."""

import uuid
from typing import Any

import ray
import torch
import transfer_queue
from tensordict import TensorDict
from verl.utils.ray_utils import auto_await

from ...errors import SyncError
from ..probe import PROMPT_TOKENS, RESPONSE_TOKENS, Answer, make_prompt, repeated, text_ids
from ..scored import Scored
from .batches import score
from .job import current_job


class Probe:
    """Checks the gap on extra requests, for steps whose rollouts may all come from older weights."""

    def __init__(self, trainer: Any, manager: Any) -> None:
        """`manager` is the checkpoint manager of the replicas that are awake while the trainer waits for a batch."""
        self._trainer, self._manager = trainer, manager
        self._ids = text_ids(trainer.tokenizer)
        self._pending: list[tuple[list[int], Any]] = []
        self._answers: list[Answer] = []
        abort = manager.abort_replicas

        @auto_await
        async def abort_and_queue(*arguments: Any, **keywords: Any) -> None:
            await abort(*arguments, **keywords)
            # The paused replicas hold the probe until after the sync, and then run it before their backlog.
            self._send()

        manager.abort_replicas = abort_and_queue

    def _send(self) -> None:
        trainer, self._pending = self._trainer, []
        rollout, truncation = trainer.config.actor_rollout_ref.rollout, current_job().truncation
        settings = {
            "temperature": rollout.temperature,
            "repetition_penalty": 1.0,
            "max_tokens": min(RESPONSE_TOKENS, rollout.response_length),
            "ignore_eos": True,
            "logprobs": True,
            **(truncation.settings() if truncation else {}),
        }
        for index, replica in enumerate(self._manager.replicas):
            prompt = make_prompt(self._ids, min(PROMPT_TOKENS, rollout.prompt_length), trainer.global_steps, index)
            request = {"prompt_ids": prompt, "sampling_params": settings, "request_id": uuid.uuid4().hex}
            self._pending.append((prompt, replica.servers[0].generate.remote(**request)))

    def _receive(self, version: int) -> bool:
        outputs = [(prompt, ray.get(call)) for prompt, call in self._pending]
        self._pending, self._answers = [], [Answer(prompt, out.token_ids, out.log_probs) for prompt, out in outputs]
        return bool(outputs) and all(
            out.token_ids and out.extra_fields["global_steps"] == version for _, out in outputs
        )

    def collect(self, version: int) -> None:
        """Waits for the answers, and asks once more if needed. Call it while the replicas are awake.

        Raises `SyncError` unless every replica answers with the weights of step `version`.
        """
        if not self._receive(version):
            self._send()
            if not self._receive(version):
                raise SyncError(f"a sampler did not answer the probe with the weights of step {version}")

    def score(self, partition: str) -> list[Scored]:
        """Scores the collected answers with the actor. Call it before the actor's next update."""
        actor = self._trainer.actor_rollout_wg
        answers = repeated(self._answers, actor.world_size)
        columns: dict[str, list[Any]] = {
            "prompts": [answer.prompt for answer in answers],
            "responses": [answer.response for answer in answers],
            "input_ids": [answer.prompt + answer.response for answer in answers],
            "position_ids": [range(len(answer.prompt + answer.response)) for answer in answers],
            **{name: [[1] * len(answer.response) for answer in answers] for name in ("response_mask", "loss_mask")},
        }
        fields = {
            name: torch.nested.as_nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)
            for name, rows in columns.items()
        }
        keys = [f"probe{uuid.uuid4().hex}_0_0" for _ in answers]
        tags = [{"seq_len": len(row)} for row in columns["input_ids"]]
        batch = transfer_queue.kv_batch_put(keys, partition, TensorDict(fields, batch_size=len(keys)), tags)
        temperature = self._trainer.config.actor_rollout_ref.rollout.temperature
        scores = score(actor, batch, temperature=temperature, micro_batch_size_per_gpu=1).unbind()
        transfer_queue.kv_clear(keys=keys, partition_id=partition)
        return [answer.scored(own) for answer, own in zip(self._answers, scores)]
