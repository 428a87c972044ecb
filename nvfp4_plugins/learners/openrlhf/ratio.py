"""Computes PPO's ratio from extra passes: one before a rollout's first optimizer step, and one per later micro-batch.

The loss keeps the gradient of its own log-probabilities, but their value is replaced. Shifting the old ones instead
would not work, as OpenRLHF's loss also derives its importance weights from those.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from openrlhf.trainer.ppo_utils.experience import make_experience_batch
from openrlhf.utils.vlm_utils import merge_mm_train_inputs
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..status import RatioCost


class RatioPasses:
    """Runs the ratio passes for one rollout's updates. Every rank makes the same number, as ZeRO-3 requires."""

    def __init__(self, trainer: Any, context: Callable[..., Any], cost: RatioCost) -> None:
        self._trainer, self._context, self._cost = trainer, context, cost
        self._buffer, self._engine = trainer.replay_buffer, trainer.actor.model
        self._first_update = self._engine.global_steps
        self._seen: set[int] = set()
        self._before: dict[int, Tensor] = {}
        # The buffer leaves this field empty, and carries it through shuffling into each micro-batch.
        for index, item in enumerate(self._buffer.items):
            item.index = [index]

    @contextlib.contextmanager
    def micro_batch(self, experience: Any, step: int) -> Iterator[None]:
        """A context around `training_step`, in which the loss uses the ratio from the extra passes."""
        self._cost.trained += len(experience.index)
        if self._engine.global_steps == self._first_update:
            # Only now is it known which sequences the shuffle has put into the first update.
            self._seen.update(experience.index)
            if self._ends_update(step):
                self._score_before(step)
            yield
            return
        now = self._score(experience)
        before = pad_sequence([self._before[index] for index in experience.index], batch_first=True)
        log_ratio = now - before.to(now.device)

        def replace(loss: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            own, old, *rest = arguments
            return own - own.detach() + (old + log_ratio), old, *rest

        with self._trainer.actor_loss_fn.register_forward_pre_hook(replace):
            yield

    def _ends_update(self, step: int) -> bool:
        if self._buffer.dynamic_batch:
            return bool(self._buffer.dynamic_optimizer_step[step])
        return self._engine.is_gradient_accumulation_boundary()

    def _score_before(self, step: int) -> None:
        """Scores the sequences that a later update will see."""
        again, items = self._trainer.max_epochs > 1, self._buffer.items
        if self._buffer.dynamic_batch:
            groups = self._buffer.dynamic_indices[0 if again else step + 1 :]
        else:
            later, size = [i for i in range(len(items)) if again or i not in self._seen], self._buffer.sample_batch_size
            groups = [later[start : start + size] for start in range(0, len(later), size)]
        passes = int(self._trainer.strategy.all_reduce(len(groups), "max"))
        for group in groups + [[0]] * (passes - len(groups)):
            experience = make_experience_batch([items[index] for index in group])
            scores = self._score(experience.to_device(torch.cuda.current_device()))
            self._before |= {index: row[: len(items[index].action_mask)] for index, row in zip(group, scores.cpu())}

    @torch.no_grad()
    def _score(self, experience: Any) -> Tensor:
        actor, ids = self._trainer.actor, experience.sequences
        inputs = {
            "attention_mask": experience.attention_mask,
            "ring_attn_group": self._trainer.strategy.ring_attn_group,
        }
        if experience.mm_train_inputs and getattr(actor, "is_vlm", False):
            inputs |= merge_mm_train_inputs(experience.mm_train_inputs, ids.device)
        actor.eval()  # `training_step` switches back
        with self._cost.measure(len(ids)), self._context(self._engine.module):
            return actor(ids, experience.action_mask, **inputs)
