"""Adds the plugins' metrics to OpenRLHF's trainers, synchronous or not, and checks that every sync arrived."""

import time
from pathlib import Path
from typing import Any

import ray
import torch
from openrlhf.trainer.ppo_trainer import BasePPOTrainer

from ...errors import GapError
from ...patch_points import wraps
from ...plugins.hookspecs import UNKNOWN_AGE, Step
from ..requests import foreign_cause
from ..scored import SamplerSetup, Scored, as_rollout, with_evidence
from .checkpoints import saved_folder
from .engine import VERSION
from .learner import current_status
from .probe import Probe


class _Watch:
    """Wrappers for a trainer's methods. Each public method gets the original as its first argument."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._plugins = trainer, trainer.args.plugins.plugins
        self._step, self._exports = 0, 0
        self._metrics: dict[str, float] = {}
        self._last_sync: Step | None = None
        # The trainer's state after the last finished step, which a checkpoint stores beside the models.
        self._client_states: dict[str, Any] | None = None
        self._probe = Probe(trainer) if any(self._plugins.call("wants_probe")) else None

    def start(self, read_states: Any) -> dict[str, Any]:
        """Syncs before the first rollout, so that a mismatch fails early. OpenRLHF does so only when it resumes."""
        states = read_states()
        if not states["global_step"] and self._plugins.implement("export_weights"):
            self._trainer.broadcast_to_vllm()
        return states

    def sync(self, broadcast: Any) -> None:
        """Times a sync, checks that every engine holds the new version, and sends the probe."""
        start = time.perf_counter()
        broadcast()
        seconds = time.perf_counter() - start
        status = ray.get(self._trainer.actor_model_group._actor_handlers[0].__ray_call__.remote(current_status))
        self._last_sync, self._exports = status.since(self._exports, self._step, seconds), status.exports
        if self._plugins.implement("export_weights"):
            engines = self._trainer.vllm_engines
            ray.get([engine.collective_rpc.remote("require_weight_version", self._exports) for engine in engines])
        if self._probe:
            self._probe.send(self._step)

    def step(self, train: Any, rollout_samples: Any, global_step: int) -> tuple[dict[str, Any], int]:
        """Runs a training step, and adds the plugins' metrics to its own."""
        self._step = global_step + 1
        metrics, finished = train(rollout_samples, global_step)
        return metrics | self._metrics | self._plugins.merged("step_metrics", step=self._last_sync), finished

    def log(self, log: Any, global_step: int, logs_dict: Any, client_states: dict[str, Any]) -> None:
        """Keeps the trainer's state, for the checkpoint that a gap would trigger."""
        self._client_states = client_states
        log(global_step, logs_dict, client_states)

    def compare(self, make: Any, rollout_samples: Any) -> Any:
        """Makes the experiences and passes them to `rollout_metrics`. On a `GapError` it saves evidence and raises."""
        experiences = make(rollout_samples)
        versions = [version for experience in experiences for version in experience.info.pop(VERSION).tolist()]
        if not self._plugins.implement("rollout_metrics"):
            return experiences
        sequences = [sequence for experience in experiences for sequence in _scored(experience)]
        if self._trainer.args.train.async_enable:
            sequences = self._with_ages(sequences, versions)
        probed = self._run_probe(sequences)
        sequences += probed
        low, high = self._trainer.args.actor.eps_clip_low_high
        foreign = ray.get([engine.foreign_settings.remote() for engine in self._trainer.vllm_engines])
        cause = foreign_cause(setting for settings in foreign for setting in settings)
        try:
            rollout = as_rollout(self._step, sequences, (1 - low, 1 + high), cause=cause)
            self._metrics = self._plugins.merged("rollout_metrics", rollout=rollout)
            if self._probe:
                self._metrics["nvfp4/probe_tokens"] = sum(len(sequence.response) for sequence in probed)
        except GapError as fault:
            folder, setup = Path(self._trainer.args.ckpt.path), self._setup_of_sampler()
            raise with_evidence(fault, sequences[fault.sequence], self._save_checkpoint, folder, setup) from None
        return experiences

    def _with_ages(self, sequences: list[Scored], versions: list[int]) -> list[Scored]:
        """Adds each token's weight age. A partial rollout that a sync interrupted has the age of its first token."""
        now = ray.get(self._trainer.vllm_engines[0].weight_version.remote())
        counted = self._plugins.implement("export_weights")
        return [
            sequence._replace(ages=torch.full(sequence.mask.shape, now - version if counted else UNKNOWN_AGE))
            for sequence, version in zip(sequences, versions, strict=True)
        ]

    def _run_probe(self, sequences: list[Scored]) -> list[Scored]:
        if not self._probe:
            return []
        answers = self._probe.collect()
        has_current = any(sequence.current().any() for sequence in sequences)
        return self._probe.score(answers) if answers and not has_current else []

    def _setup_of_sampler(self) -> SamplerSetup:
        args = self._trainer.args
        settings = "with `--vllm.enforce_eager` and without `--vllm.enable_prefix_caching`"
        model, ranks = args.actor.model_name_or_path, args.vllm.tensor_parallel_size
        return SamplerSetup(model, "vllm", args.rollout.temperature, ranks, settings)

    def _save_checkpoint(self) -> Path | None:
        if self._client_states is None:
            return None
        trainer, tag = self._trainer, f"global_step{self._step - 1}"
        calls = trainer.actor_model_group.async_run_method(
            "save_checkpoint", tag=tag, client_states=self._client_states
        )
        if trainer.critic_model_group is not None:
            calls += trainer.critic_model_group.async_run_method("save_checkpoint", tag=tag)
        ray.get(calls)
        return saved_folder(trainer.args.ckpt, tag)


def _scored(experience: Any) -> list[Scored]:
    """Splits a batch into sequences.

    OpenRLHF pads on the right, and its log-probabilities start at the second token.
    """
    columns = experience.action_mask, experience.rollout_log_probs, experience.action_log_probs
    sequences = []
    for ids, length, *rows in zip(experience.sequences, experience.attention_mask.sum(1).tolist(), *columns):
        first = int(rows[0].int().argmax())
        sequences.append(Scored(ids[: first + 1], ids[first + 1 : length], *(row[first : length - 1] for row in rows)))
    return sequences


def attach() -> None:
    """Wraps the methods of every trainer that this process creates. Call it once."""

    @wraps(BasePPOTrainer, "__init__")
    def _(init: Any, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        init(trainer, *arguments, **keywords)
        # We wrap the instance's methods, as Ray copies every inherited method into its actor classes.
        watch = _Watch(trainer)
        wraps(trainer, "init_checkpoint_states")(watch.start)
        wraps(trainer, "broadcast_to_vllm")(watch.sync)
        wraps(trainer, "train_step")(watch.step)
        wraps(trainer, "save_logs_and_checkpoints")(watch.log)
        wraps(trainer.experience_maker, "make_experience_batch")(watch.compare)
