"""Finds out whether each learner rank's stream reaches one known rank of an expert-parallel sampler."""

from typing import Any

from .keys import ROLLOUT, engine_arguments, plain


def paired_ranks(config: Any) -> int:
    """Returns the sampler's expert parallel size if learner rank r feeds only its rank r % size, and otherwise 1."""
    rollout = config.actor_rollout_ref.rollout
    # A checkpoint engine broadcasts one stream to all ranks, and SGLang's ranks must get tensors of the same names.
    if rollout.name != "vllm" or config.trainer.v1.trainer_mode == "separate_async":
        return 1
    # With these, vLLM's ranks are not the ones that verl's own keys give.
    if plain(config, f"{ROLLOUT}.disaggregation.enabled") or any("parallel" in key for key in engine_arguments(config)):
        return 1
    return rollout.expert_parallel_size
