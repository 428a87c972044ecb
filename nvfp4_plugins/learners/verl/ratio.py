"""Computes PPO's ratio from extra passes: one before a rollout's updates, and one before each update but the first.

The loss keeps its own log-probabilities, for the gradient and the KL term. Only the old ones are shifted.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from verl.utils import tensordict_utils
from verl.workers.engine import BaseEngine
from verl.workers.utils.padding import response_from_nested

from .batches import MiniBatches, fetch, mend_positions, score, store
from .hooked import status
from .job import current_job

_ASKED, _BEFORE, _LOG_RATIO = "ratio_pass", "ratio_pass_log_probs", "ratio_pass_log_ratio"
_UNSCORED = torch.inf
"""Marks rows that were not scored, as no log-probability has this value."""
_ONLY_FOR_THE_LOSS = ("calculate_entropy", "distillation_use_topk", "distillation_only")


def score_before_updates(actor: Any, batch: Any, updates: MiniBatches, config: Any) -> Any:
    """Runs in the trainer. Scores the rows that a later update will see, and returns the batch with their values."""
    unneeded = updates.first() if config.actor.ppo_epochs == 1 else set()
    if not (keys := [key for row, key in enumerate(batch.keys) if row not in unneeded]):
        return batch
    options = {
        _ASKED: True,
        "temperature": config.rollout.temperature,
        # The scoring pass's own micro-batch size might not divide this subset of the batch.
        "micro_batch_size_per_gpu": config.actor.ppo_micro_batch_size_per_gpu,
    }
    scores = dict(zip(keys, score(actor, batch.select_keys(keys), **options).unbind()))
    data = fetch(batch, "response_mask")
    rows = [
        scores[key].float() if key in scores else torch.full(mask.shape, _UNSCORED)
        for key, mask in zip(batch.keys, data["response_mask"].unbind())
    ]
    data[_BEFORE] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    return store(batch, data.select(_BEFORE))


def _minus(a: Tensor, b: Tensor) -> Tensor:
    """Subtracts nested tensors of equal lengths row by row, as torch does so only if they share their offsets."""
    rows = [x - y for x, y in zip(a.to(b.device).unbind(), b.unbind(), strict=True)]
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def _with_ratio(loss_function: Any, *, data: Any, **rest: Any) -> Any:
    if output := rest.get("model_output"):  # distillation also calls the loss on logits
        own = response_from_nested(output["log_probs"].detach(), data["response_mask"])
        data["old_log_probs"] = _minus(own, data[_LOG_RATIO])
    return loss_function(data=data, **rest)


class RatioPass(BaseEngine):
    """Mixin for verl's FSDP and Megatron engines that runs the passes of the `ratio_pass` hook."""

    _weights_moved = False
    """Whether an update has run since the pass before the updates."""

    def _infer_for_ratio(self, data: Any) -> Any:
        # Megatron holds a list of pipeline chunks.
        model = nn.ModuleList(self.module) if isinstance(self.module, list) else self.module
        with status.ratio_cost.measure(len(data)), current_job().plugins.single("ratio_pass")(model):
            return super().infer_batch(data)

    def infer_batch(self, data: Any, loss_function: Any = None) -> Any:
        if not tensordict_utils.get(data, _ASKED, default=False):
            return super().infer_batch(data, loss_function)
        self._weights_moved = False
        mend_positions(data)
        return self._infer_for_ratio(data)

    def train_batch(self, data: Any, loss_function: Any) -> Any:
        status.ratio_cost.trained += len(data)
        moved, self._weights_moved = self._weights_moved, True
        if not moved or _BEFORE not in data:
            return super().train_batch(data, loss_function)
        if any((row == _UNSCORED).any() for row in data[_BEFORE].unbind()):
            raise RuntimeError("verl cut its mini-batches in an order that the plugin does not know: pass ratio=own")
        # Only the last pipeline stage has an output, and only it computes the loss.
        if output := self._infer_for_ratio(data.exclude(*_ONLY_FOR_THE_LOSS)).get("model_output"):
            data[_LOG_RATIO] = _minus(response_from_nested(output["log_probs"], data["response_mask"]), data[_BEFORE])
        return super().train_batch(data, functools.partial(_with_ratio, loss_function))
