"""verl's synchronous trainer with the plugins' metrics, and a check that every sync landed."""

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
from ...plugins.hookspecs import Step
from .engine import take_first_update, take_status
from .job import current_job
from .scored import FIELDS, Scored, as_rollout, read_scored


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
        where = {"keys": batch.keys, "partition_id": batch.partition_id}
        if current_job().scoring == "skipped":
            data = transfer_queue.kv_batch_get(**where, select_fields=["rollout_log_probs"])
            transfer_queue.kv_batch_put(**where, fields=data.rename_key_("rollout_log_probs", "old_log_probs"))
            return batch
        batch = super()._compute_old_log_prob(batch, metrics)
        if current_job().scoring == "own" and self._plugins.implement("rollout_metrics"):
            data = transfer_queue.kv_batch_get(**where, select_fields=[*FIELDS, "old_log_probs"])
            self._compare(read_scored(data, data["old_log_probs"]))
        return batch

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._update_actor(batch, metrics)
        if current_job().scoring == "skipped":
            metrics["actor/entropy"] = metrics["actor/entropy_loss"]  # which the scoring pass would have logged
        if current_job().scoring != "own":
            self._compare(self.actor_rollout_wg.execute_func_rank_zero(take_first_update))
        return batch

    def _compare(self, sequences: list[Scored]) -> None:
        actor = self.config.actor_rollout_ref.actor
        low, high = (actor.clip_ratio if x is None else x for x in (actor.clip_ratio_low, actor.clip_ratio_high))
        rollout = as_rollout(self.global_steps, sequences, (1 - low, 1 + high))
        try:
            self._plugin_metrics |= self._plugins.merged("rollout_metrics", rollout=rollout)
        except GapError as fault:
            if not self._has_trained:
                raise
            self._save_checkpoint()
            path = Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}", "nvfp4_gap.jsonl")
            sequences[fault.sequence].save(fault.token, path)
            raise GapError(f"{fault}. Saved the checkpoint of the weights before this step, and {path}") from None

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        super()._compute_metrics(batch, metrics, *arguments, **keywords)
        metrics.update(self._plugin_metrics)
        self._plugin_metrics = {}


class _TaskRunner(TaskRunnerV1.__ray_actor_class__):
    def run(self, config: Any) -> None:
        TRAINER_REGISTRY["sync"] = Trainer
        super().run(config)


TaskRunner = ray.remote(_TaskRunner)
