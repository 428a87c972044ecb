"""Decides in the driver how a job scores its rollouts, and which of verl's settings that needs."""

from collections.abc import Sequence
from typing import Any, Literal

from ... import log
from ...plugins.launch import Launch
from ...plugins.manager import Plugins
from .job import Job
from .keys import ACTOR, ROLLOUT, plain, was_given
from .pairing import paired_ranks

CORRECTION = "algorithm.rollout_correction"
_DEFAULT_THRESHOLD = 2.0


def plan_job(config: Any, launch: Launch, plugins: Plugins, overrides: Sequence[str]) -> tuple[Job, dict[str, Any]]:
    """Returns the job as its workers will see it, and the changes to verl's config that it needs."""
    changes = _correction_changes(config, plugins, overrides)
    bucket = plain(config, f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes") << 20
    rollout = config.actor_rollout_ref.rollout
    ages, replays = _ages(launch), rollout.enable_rollout_routing_replay
    scoring = _scoring(config, plugins, ages)
    job = Job(plugins, bucket, scoring, rollout.name == "vllm", replays, ages, paired_ranks(config))
    if job.truncation and job.truncation.top_k:
        changes[f"{ROLLOUT}.top_k"] = job.truncation.top_k
    share = min(1, plain(config, f"{ACTOR}.ppo_mini_batch_size") / config.data.train_batch_size)
    covers = f"each rollout's first update compares a random {share:.0%} of the trajectories with the sampler"
    if job.scoring == "skipped":
        log.say(f"skipping the scoring pass after the first step, as {covers}")
        changes[f"{ACTOR}.calculate_entropy"] = True
    elif job.scoring == "bypassed":
        log.say(f"with bypass_mode, {covers}")
    return job, changes


def _correction_changes(config: Any, plugins: Plugins, overrides: Sequence[str]) -> dict[str, Any]:
    correction = plugins.single("correction")
    changes: dict[str, Any] = {}
    if correction or plugins.implement("rollout_metrics"):
        changes[f"{ROLLOUT}.calculate_log_probs"] = True
    chosen = {key: plain(config, f"{CORRECTION}.{key}") for key in ("rollout_is", "rollout_rs", "bypass_mode")}
    if correction and not any(chosen.values()) and not was_given(f"{CORRECTION}.rollout_is", overrides):
        changes[f"{CORRECTION}.rollout_is"] = correction.level
        key = f"{CORRECTION}.rollout_is_threshold"
        if plain(config, key) == _DEFAULT_THRESHOLD and not was_given(key, overrides):
            changes[key] = correction.threshold
    elif correction:
        log.say(f"keeping your {CORRECTION}: {chosen}")
    return changes


def _ages(launch: Launch) -> Literal["zero", "tracked", "unknown"]:
    stale = launch.having("stale_rollouts")
    if any(feature.setting.startswith("skip.") for feature in stale):
        return "unknown"
    return "tracked" if stale else "zero"


def _scoring(config: Any, plugins: Plugins, ages: str) -> Literal["own", "bypassed", "skipped"]:
    if plain(config, f"{CORRECTION}.bypass_mode"):
        return "bypassed"
    share_suffices = any(plugins.call("stops_on_any_gap")) and not any(plugins.call("needs_every_token"))
    return "skipped" if share_suffices and ages == "zero" else "own"
