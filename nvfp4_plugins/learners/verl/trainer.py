"""verl's synchronous trainer with the plugins' metrics, and a check that every sync landed."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import transfer_queue
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.v1.trainer_base import TRAINER_REGISTRY
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

from ...errors import GapError, SyncError
from ...plugins.hookspecs import Rollout, Step
from .engine import take_status
from .job import current_job

SEQUENCE_FORMAT_VERSION = 1


class Trainer(PPOTrainerSync):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._plugins = current_job().plugins
        self._plugin_metrics: dict[str, float] = {}
        self._exports, self._has_trained = 0, False

    def on_init_end(self) -> None:
        self._sync(super().on_init_end)

    def on_step_end(self) -> None:
        self._plugin_metrics |= self._plugins.merged("step_metrics", step=self._sync(super().on_step_end))
        self._has_trained = True

    def _sync(self, update: Callable[[], None]) -> Step:
        start = time.perf_counter()
        update()
        seconds = time.perf_counter() - start
        status = self.actor_rollout_wg.execute_func_rank_zero(take_status)
        if status.exports == self._exports:
            raise SyncError(f"a sync was skipped: the learner sent no weights after step {self.global_steps}")
        self._exports = status.exports
        if self._plugins.implement("export_weights"):
            servers = [server for replica in self.checkpoint_manager.replicas for server in replica.servers]
            ray.get(
                [server.collective_rpc.remote("require_weight_version", args=(self._exports,)) for server in servers]
            )
        return Step(status.sync_bytes, seconds, status.export_statistics, status.clipped_shares)

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._compute_old_log_prob(batch, metrics)
        correction = self.config.algorithm.get("rollout_correction") or {}
        if correction.get("bypass_mode") or not self._plugins.implement("rollout_metrics"):
            return batch
        data = _fetch(batch, "old_log_probs", "rollout_log_probs", "response_mask").to_padded_tensor()
        actor = self.config.actor_rollout_ref.actor
        low, high = (
            actor.clip_ratio if ratio is None else ratio for ratio in (actor.clip_ratio_low, actor.clip_ratio_high)
        )
        sides = data["old_log_probs"], data["rollout_log_probs"]
        rollout = Rollout(self.global_steps, *sides, data["response_mask"].bool(), (1 - low, 1 + high))
        try:
            self._plugin_metrics |= self._plugins.merged("rollout_metrics", rollout=rollout)
        except GapError as fault:
            if not self._has_trained:
                raise
            self._save_checkpoint()
            path = self._save_sequence(batch, rollout, fault)
            raise GapError(f"{fault}. Saved the checkpoint of the weights before this step, and {path}") from None
        return batch

    def _save_sequence(self, batch: Any, rollout: Rollout, fault: GapError) -> Path:
        """As a prompts file for `nvfp4 diagnose`: the context of the first token that differs."""
        data, at = _fetch(batch, "prompts", "responses"), (fault.sequence, fault.token)
        prompt, response = (data[field][fault.sequence].tolist() for field in ("prompts", "responses"))
        line = {
            "version": SEQUENCE_FORMAT_VERSION,
            "prompt_token_ids": prompt + response[: fault.token],
            "prompt_length": len(prompt),
            "continuation_token_ids": response[fault.token :],
            "learner_logprob": rollout.learner_logprobs[at].item(),
            "sampler_logprob": rollout.sampler_logprobs[at].item(),
        }
        path = Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}", "nvfp4_gap.jsonl")
        path.write_text(json.dumps(line) + "\n")
        return path

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        super()._compute_metrics(batch, metrics, *arguments, **keywords)
        metrics.update(self._plugin_metrics)
        self._plugin_metrics = {}


def _fetch(batch: Any, *fields: str) -> Any:
    return transfer_queue.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields))


class _TaskRunner(TaskRunnerV1.__ray_actor_class__):
    def run(self, config: Any) -> None:
        TRAINER_REGISTRY["sync"] = Trainer
        super().run(config)


TaskRunner = ray.remote(_TaskRunner)
