"""Adds the plugins' metrics and the gap check to verl's trainers, and checks that every sync arrived."""

import functools
import time
from pathlib import Path
from typing import Any

import ray
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.v1.trainer_base import TRAINER_REGISTRY, PPOTrainer
from verl.workers.rollout.replica import RolloutReplicaRegistry

from ... import log
from ...errors import GapError
from ...patch_points import wraps
from ...plugins.hookspecs import Step
from ..requests import foreign_cause
from ..scored import SamplerSetup, Scored, as_rollout, with_evidence
from .ages import store_ages
from .batches import MiniBatches, fetch, names_custom_loop, score, shows_custom_loop, store
from .hooked import AGES, COMPARED, FIELDS, read_scored, take_first_update, take_status
from .job import current_job
from .keys import ROLLOUT, engine_ranks
from .polling import poll_promptly
from .probe import Probe
from .ratio import score_before_updates
from .requests import noting_requests, read_requests


class Trainer(PPOTrainer):
    """Mixin for the trainer class of the job's mode that calls the plugins' hooks. List it first in the bases."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._plugins = current_job().plugins
        self._plugin_metrics: dict[str, float] = {}
        self._syncs: list[Step] = []
        self._exports, self._has_trained = 0, False
        self._custom_loop, self._compares_all = False, True
        self._cause = ""
        self._probe: Probe | None = None
        # A step can have several parts, and the plugins get every sequence that it has scored so far.
        self._scored: list[Scored] = []
        self._share, self._reported = 1.0, 0
        poll_promptly(self.replay_buffer)

    def get_llm_client(self) -> Any:
        return noting_requests(super().get_llm_client())

    def on_init_end(self) -> None:
        # The separate_async trainer has a second manager, for the samplers on their own GPUs.
        for name in ("checkpoint_manager", "standalone_checkpoint_manager"):
            if manager := getattr(self, name, None):
                wraps(manager, "update_weights")(functools.partial(self._sync, manager))
        if any(self._plugins.call("wants_probe")):
            self._probe = Probe(self, getattr(self, "standalone_checkpoint_manager", self.checkpoint_manager))
        super().on_init_end()

    def on_sample_end(self) -> None:
        if self._probe and not self.local_trigger_step:
            self._probe.collect(self.global_steps - 1)
        super().on_sample_end()

    def on_step_end(self) -> None:
        self._report()
        self._syncs, self._scored, self._reported = [], [], 0
        super().on_step_end()
        self._plugin_metrics |= self._plugins.merged("step_metrics", step=self._syncs[0])
        self._has_trained = True

    def _sync(self, manager: Any, update: Any, *arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        result = update(*arguments, **keywords)
        seconds = time.perf_counter() - start
        status = self.actor_rollout_wg.execute_func_rank_zero(take_status)
        step = status.since(self._exports, self.global_steps, seconds)
        self._exports = status.exports
        if self._plugins.implement("receive_weights"):
            ray.get([self._require_version(replica.servers[0]) for replica in manager.replicas])
        self._syncs.append(step)
        return result

    def _require_version(self, server: Any) -> Any:
        """Starts the check of a replica's weight version. Its first server answers for all of its nodes."""
        if self.config.actor_rollout_ref.rollout.name == "sglang":
            return server.require_weight_version.remote(self._exports)
        return server.collective_rpc.remote("require_weight_version", args=(self._exports,))

    def _submit_batch_to_rollout(self, batch: Any) -> int:
        self._note_loop(names_custom_loop(batch))
        return super()._submit_batch_to_rollout(batch)

    def _note_loop(self, found: bool) -> None:
        if found and not self._custom_loop:
            self._custom_loop = True
            if current_job().scoring != "own" and any(self._plugins.call("stops_on_any_gap")):
                found_here = f"step {self.global_steps} has a multi-turn or custom agent loop"
                log.say(f"{found_here}, so every token is compared from here on")

    def _must_compare_all(self) -> bool:
        """Returns whether a scoring pass must compare every token. If not, the first update compares its own rows."""
        if current_job().scoring == "own":
            return True
        has_update = self.config.trainer.critic_warmup <= self.global_steps
        routine = self._has_trained and has_update and not self._custom_loop
        asked = any(self._plugins.call("needs_every_token"))
        return any(self._plugins.call("stops_on_any_gap")) and (asked or not routine)

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        self._note_loop(self._custom_loop or shows_custom_loop(fetch(batch, "num_turns", "response_mask")))
        self._compares_all = self._must_compare_all()
        has_current = self._read_requests(batch)
        # The sample that the first update compares may miss the few tokens that have the learner's current weights.
        if self._probe and not self.local_trigger_step:
            probed = [] if has_current and self._compares_all else self._probe.score(batch.partition_id)
            self._plugin_metrics["nvfp4/probe_tokens"] = sum(len(sequence.response) for sequence in probed)
            self._scored += probed
            if any(map(Scored.differs, probed)):
                self._report()
        if self._skips_scoring():
            store(batch, fetch(batch, "rollout_log_probs").rename_key_("rollout_log_probs", "old_log_probs"))
            return batch
        batch = super()._compute_old_log_prob(batch, metrics)
        if self._compares_all and self._plugins.implement("rollout_metrics"):
            data = fetch(batch, *FIELDS, "old_log_probs", *([AGES] if current_job().ages != "zero" else []))
            # Under bypass_mode the old log-probabilities are the sampler's.
            bypassed = current_job().scoring == "bypassed"
            self._compare(read_scored(data, score(self.actor_rollout_wg, batch) if bypassed else data["old_log_probs"]))
        return batch

    def _read_requests(self, batch: Any) -> bool:
        """Notes what would explain a gap, and the tokens' ages. Returns whether any token has the learner's weights."""
        job, version = current_job(), self.global_steps - 1
        requests = read_requests(batch) if self._compares_all or job.ages != "zero" else []
        self._cause = foreign_cause(setting for row in requests for request in row for setting in request.foreign)
        if job.ages == "zero":
            return True
        # Only the separate_async trainer scores a step's later parts with the weights of the last sync.
        if self.local_trigger_step and (self.trainer_mode != "separate_async" or job.scoring != "own"):
            version += 1
        return store_ages(batch, requests if job.ages == "tracked" else [[]] * len(batch), version)

    def _skips_scoring(self) -> bool:
        return current_job().scoring == "skipped" and not self._compares_all

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._compute_advantage(batch, metrics)
        if self._skips_scoring():
            # These metrics mean nothing here, as verl has compared the sampler's log-probabilities with their copy.
            for name in [name for name in metrics if name.startswith("rollout_corr/")]:
                del metrics[name]
        return batch

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        actor, config = self.actor_rollout_wg, self.config.actor_rollout_ref
        ranks, size = max(actor._dispatch_info["actor"]) + 1, config.actor.ppo_mini_batch_size * config.rollout.n
        updates = MiniBatches(len(batch), ranks, size, config.actor.shuffle, config.actor.data_loader_seed)
        if not self._compares_all:
            # In verl's order the first update would get the trajectories that finished first.
            batch.reorder(updates.random_order(self.global_steps))
        if self._plugins.single("ratio_pass"):
            batch = score_before_updates(actor, batch, updates, config)
        batch.extra_info[COMPARED] = self._compares_all
        batch = super()._update_actor(batch, metrics)
        if self._skips_scoring():
            metrics["actor/entropy"] = metrics["actor/entropy_loss"]  # measured in the updates' forward passes
        # The separate_async trainer runs this several times between two syncs.
        if not self._compares_all and (first := actor.execute_func_rank_zero(take_first_update)):
            self._compare(first, len(first) / (len(batch) * self.parameter_sync_step))
        return batch

    def _compare(self, sequences: list[Scored], share: float = 1.0) -> None:
        self._scored, self._share = self._scored + sequences, share
        if self.local_trigger_step == self.parameter_sync_step - 1 or any(map(Scored.differs, sequences)):
            self._report()

    def _report(self) -> None:
        if self._reported == len(sequences := self._scored):
            return
        self._reported, share = len(sequences), self._share
        actor = self.config.actor_rollout_ref.actor
        low, high = (actor.clip_ratio if x is None else x for x in (actor.clip_ratio_low, actor.clip_ratio_high))
        rollout = as_rollout(self.global_steps, sequences, (1 - low, 1 + high), share, self._custom_loop, self._cause)
        try:
            self._plugin_metrics |= self._plugins.merged("rollout_metrics", rollout=rollout)
        except GapError as fault:
            folder, setup = Path(self.config.trainer.default_local_dir), self._setup_of_sampler()
            raise with_evidence(fault, sequences[fault.sequence], self._save_before_stop, folder, setup) from None

    def _save_before_stop(self) -> Path | None:
        if not self._has_trained:
            return None
        self._save_checkpoint()
        return Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}")

    def _setup_of_sampler(self) -> SamplerSetup:
        model, rollout = self.config.actor_rollout_ref.model, self.config.actor_rollout_ref.rollout
        cache = (
            f"+{ROLLOUT}.engine_kwargs.sglang.disable_radix_cache=True"
            if rollout.name == "sglang"
            else f"{ROLLOUT}.enable_prefix_caching=False"
        )
        settings = f"with `{ROLLOUT}.enforce_eager=True {cache}`"
        ranks = engine_ranks(self.config) or rollout.tensor_model_parallel_size
        return SamplerSetup(model.path, rollout.name, rollout.temperature, ranks, settings)

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        super()._compute_metrics(batch, metrics, *arguments, **keywords)
        metrics.update(self._plugin_metrics)
        self._plugin_metrics = {}


class _TaskRunner(TaskRunnerV1.__ray_actor_class__):
    def run(self, config: Any) -> None:
        mode = config.trainer.v1.trainer_mode
        TRAINER_REGISTRY[mode] = type("Trainer", (Trainer, TRAINER_REGISTRY[mode]), {})
        if config.actor_rollout_ref.rollout.name == "sglang":
            RolloutReplicaRegistry.get("sglang")  # verl imports SGLang in a way that needs no GPU
            from .sglang_server import Replica

            RolloutReplicaRegistry.register("sglang", lambda: Replica)
        else:
            from . import vllm_server

            vllm_server.register()
        super().run(config)


TaskRunner = ray.remote(_TaskRunner)
