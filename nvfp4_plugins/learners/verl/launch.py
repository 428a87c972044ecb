"""Reads verl's final config as a `Launch`."""

import os
from collections.abc import Sequence
from typing import Any

from ...models.loading import gpu_memory
from ...plugins.launch import Launch
from ...truncation import Truncation
from .checkpoints import resumed_config
from .features import read_features
from .images import image_features
from .keys import ACTOR, ENVIRONMENT, MODEL, ROLLOUT, SAMPLER_TP, engine_arguments, engine_ranks, plain, was_given
from .megatron_obstacles import megatron_obstacles
from .model import Model

DEFAULT_SAMPLER_TP = 2


def read_launch(config: Any, model: Model, overrides: Sequence[str]) -> Launch:
    """Builds the `Launch`. `overrides` are Hydra's arguments, which show what the user chose."""
    actor, arguments = config.actor_rollout_ref.actor, engine_arguments(config)
    environment = {name: str(value) for name, value in {**os.environ, **(plain(config, ENVIRONMENT) or {})}.items()}
    share = arguments.get("gpu_memory_utilization") or arguments.get("mem_fraction_static")
    ranks, chosen = _sampler_ranks(config, overrides)
    cache = arguments.get("kv_cache_memory_bytes")
    return Launch(
        model_config=model.config,
        features=[
            *read_features(config, environment),
            *model.features,
            *image_features(config, model.config),
            *megatron_obstacles(config, model.config),
        ],
        trust_remote_code=plain(config, f"{MODEL}.trust_remote_code"),
        sampler_memory=gpu_memory(share or plain(config, f"{ROLLOUT}.gpu_memory_utilization")),
        sampler_ranks=ranks,
        sampler_ranks_chosen=chosen,
        sampler_data_ranks=config.actor_rollout_ref.rollout.data_parallel_size,
        resumed_config=resumed_config(config),
        updates_per_rollout=-(-config.data.train_batch_size // actor.ppo_mini_batch_size) * actor.ppo_epochs,
        learner="megatron" if plain(config, f"{ACTOR}.strategy") == "megatron" else "transformers",
        environment=environment,
        has_ratio_pass=config.trainer.v1.trainer_mode != "separate_async"
        and not plain(config, "algorithm.rollout_correction.bypass_mode"),
        request_tokens=_request_tokens(config, model),
        sampler_cache_memory=cache if isinstance(cache, int) else None,
        truncation=read_truncation(config),
        sampler=config.actor_rollout_ref.rollout.name,
    )


def read_truncation(config: Any) -> Truncation:
    """Returns the top-k and top-p settings of verl's training rollouts."""
    rollout = config.actor_rollout_ref.rollout
    return Truncation(top_k=max(rollout.top_k or 0, 0), top_p=rollout.top_p or 1.0)


def _sampler_ranks(config: Any, overrides: Sequence[str]) -> tuple[int, bool]:
    """Returns the sampler's tensor parallel size, and whether the user chose it."""
    rollout = config.actor_rollout_ref.rollout
    if ranks := engine_ranks(config):
        return ranks, True
    ranks = rollout.tensor_model_parallel_size
    spread = max(rollout.expert_parallel_size, rollout.data_parallel_size) > 1
    if ranks != DEFAULT_SAMPLER_TP or was_given(SAMPLER_TP, overrides) or spread:
        return ranks, True
    # verl cannot start with its default on an odd number of GPUs, so nothing is lost by trying 1.
    odd = any(pool.nnodes * pool.n_gpus_per_node % ranks for pool in (config.trainer, rollout))
    return 1 if odd else ranks, False


def _request_tokens(config: Any, model: Model) -> int:
    rollout = config.actor_rollout_ref.rollout
    longest = rollout.prompt_length + rollout.response_length
    if rollout.name != "vllm":
        return longest
    # vLLM does not start unless its cache holds a request of max_model_len, however short the job's are.
    limits = engine_arguments(config).get("max_model_len"), rollout.max_model_len
    context = getattr(model.config.get_text_config(), "max_position_embeddings", longest)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), context)
