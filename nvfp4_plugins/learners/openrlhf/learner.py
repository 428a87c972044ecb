"""Calls the plugins' hooks in the processes that hold OpenRLHF's models."""

import contextlib
from collections import defaultdict
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from openrlhf.models import Actor
from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer
from openrlhf.utils.deepspeed import DeepspeedStrategy
from torch import Tensor

from ...errors import SettingError
from ...patch_points import wraps
from ..status import Status
from . import sync
from .launch import RECORD_FILE
from .ratio import RatioPasses

status = Status()
# For each update since the last sync, this counts the tokens that PPO clipped and all tokens.
_counts: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))


def current_status(worker: Any) -> Status:
    """Returns the actor's status and resets its counters. The trainer runs this on the actor's first rank."""
    return status.take()


def _scored_forward(
    actor: Any,
    sequences: Tensor,
    action_mask: Tensor,
    attention_mask: Tensor,
    return_output: bool = False,
    ring_attn_group: Any = None,
    packed_seq_lens: Any = None,
    return_entropy: bool = False,
    **images: Any,
) -> Any:
    """Replaces `Actor.forward`, so that the plugin's scorer gets the logits. It always packs the batch."""
    if images:
        raise SettingError(
            f"a plugin's scorer runs text only, and the batch has {min(images)}: set --data.max_images_per_prompt"
        )
    real = attention_mask.bool()
    output = actor.model(sequences[real][None], position_ids=(real.cumsum(-1) - 1)[real][None])
    packed = actor.plugin_scorer.score_logits(output.logits[0], sequences.roll(-1, 1)[real], actor.temperature)
    logprobs, output.entropy = (part.new_zeros(real.shape).masked_scatter(real, part)[:, :-1] for part in packed)
    logprobs = logprobs[:, -action_mask.shape[1] :] * action_mask
    return (logprobs, output) if return_output else logprobs


def _prepare(prepare: Any, strategy: Any, *entries: Any) -> Any:
    """Wraps `DeepspeedStrategy.prepare` to run the hooks on each `Actor`, and so on no critic or reward model.

    A model that trains arrives in a tuple with its optimizer's settings.
    """
    plugins = strategy.args.plugins.plugins
    for entry in entries:
        trains = isinstance(entry, tuple)
        if not isinstance(actor := entry[0] if trains else entry, Actor):
            continue
        # The actor's process also holds its moving average, which is the model that gets saved.
        role = "actor" if trains or hasattr(strategy, "plugin_exporter") else "reference"
        plugins.call("prepare_learner", model=actor.model, role=role)
        if scorer := plugins.single("scorer", role=role, truncation=plugins.single("truncation")):
            actor.plugin_scorer, actor.forward = scorer, MethodType(_scored_forward, actor)
        if trains:
            strategy.plugin_exporter = plugins.single("export_weights", model=actor.model, destination=None)
    return prepare(strategy, *entries)


def _save(save: Any, strategy: Any, model: Any, save_dir: str, tag: str, *arguments: Any, **keywords: Any) -> None:
    save(strategy, model, save_dir, tag, *arguments, **keywords)
    if hasattr(strategy, "plugin_exporter") and strategy.is_rank_0():
        model.module.config.to_json_file(Path(save_dir, tag, RECORD_FILE))


def _train_on_rollout(train: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    context = trainer.strategy.args.plugins.plugins.single("ratio_pass")
    trainer.plugin_ratio = context and RatioPasses(trainer, context, status.ratio_cost)
    return train(trainer, *arguments, **keywords)


def _train(train: Any, trainer: Any, experience: Any, kl_ctl: float, step: int, *rest: Any) -> dict[str, Any]:
    update = trainer.actor.model.global_steps
    with trainer.plugin_ratio.micro_batch(experience, step) if trainer.plugin_ratio else contextlib.nullcontext():
        result = train(trainer, experience, kl_ctl, step, *rest)
    tokens = result["num_action_tokens"]
    _counts[update] += torch.tensor([float(result["metrics"]["ppo_clip_ratio"]) * tokens, tokens])
    return result


def _broadcast(broadcast: Any, trainer: Any) -> None:
    if exporter := trainer.strategy.plugin_exporter:
        status.sync_bytes = sync.send(trainer, exporter, status.exports + 1)
        status.export_statistics = exporter.statistics
    else:
        broadcast(trainer)
        status.sync_bytes = sum(2 * getattr(p, "ds_numel", p.numel()) for p in trainer.actor.parameters())
    status.exports += 1
    totals = [trainer.strategy.all_reduce(counts, "sum").tolist() for counts in _counts.values()]
    status.clipped_shares = [clipped / tokens for clipped, tokens in totals if tokens]
    _counts.clear()


def attach() -> None:
    """Wraps the methods of OpenRLHF's strategy and actor trainer. Call it once per process."""
    wraps(DeepspeedStrategy, "prepare")(_prepare)
    wraps(DeepspeedStrategy, "save_ckpt")(_save)
    wraps(ActorPPOTrainer, "ppo_train")(_train_on_rollout)
    wraps(ActorPPOTrainer, "training_step")(_train)
    wraps(ActorPPOTrainer, "broadcast_to_vllm")(_broadcast)
