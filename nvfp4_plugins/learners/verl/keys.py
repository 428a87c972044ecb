"""Reads keys of verl's config."""

from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

MODEL, ACTOR, REF, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "ref", "rollout"))
ENVIRONMENT = "ray_kwargs.ray_init.runtime_env.env_vars"
SAMPLER_TP = f"{ROLLOUT}.tensor_model_parallel_size"


def plain(config: Any, key: str) -> Any:
    """Returns a key's value as plain Python objects, or None if the key is missing."""
    value = OmegaConf.select(config, key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def was_given(key: str, overrides: Sequence[str]) -> bool:
    """Returns whether the command line's Hydra overrides set this key."""
    return any(override.lstrip("+").partition("=")[0] == key for override in overrides)


def engine_key(config: Any) -> str:
    """Returns the key of the `engine_kwargs` for the job's inference engine."""
    return f"{ROLLOUT}.engine_kwargs.{plain(config, f'{ROLLOUT}.name')}"


def engine_arguments(config: Any) -> dict[str, Any]:
    """Returns the sampler's `engine_kwargs`, which override the arguments that verl derives from its own keys."""
    given = plain(config, engine_key(config)) or {}
    return {name.replace("-", "_"): value for name, value in given.items() if value is not None}


def engine_ranks(config: Any) -> int | None:
    """Returns the tensor parallel size in the sampler's `engine_kwargs`, which wins over verl's own key, or None."""
    arguments = engine_arguments(config)
    return arguments.get("tensor_parallel_size") or arguments.get("tp_size")


def override_key(config: Any) -> str:
    """Returns the key of the changes that verl makes to the learner's transformers config."""
    key = f"{MODEL}.override_config"
    return f"{key}.model_config" if "model_config" in (plain(config, key) or {}) else key
