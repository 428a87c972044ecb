"""Reads verl's final config as a `Launch`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from transformers import AutoConfig
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
from verl.utils.fs import copy_to_local
from verl.utils.model import update_model_config

from ...errors import SettingError
from ...models.loading import card_memory
from ...plugins.launch import Feature, Kind, Launch
from ...samplers import engine_features
from ..megatron.settings import config_features

MODEL, ACTOR, REF, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "ref", "rollout"))
ENVIRONMENT = "ray_kwargs.ray_init.runtime_env.env_vars"
SAMPLER_TP = f"{ROLLOUT}.tensor_model_parallel_size"
DEFAULT_SAMPLER_TP = 2

_SAMPLERS = ("vllm", "sglang")
_BF16 = ("bf16", "bfloat16")
_FSDP = (f"{ACTOR}.fsdp_config", f"{REF}.fsdp_config")
_REPLAY = f"{ACTOR}.megatron.router_replay.mode"

# A key, the values that leave its feature off, and the feature's kind. The first value is the remedy.
_RULES: list[tuple[str, tuple[Any, ...], Kind]] = [
    (f"{MODEL}.lora_rank", (0,), "lora"),
    (f"{MODEL}.lora.rank", (0,), "lora"),
    (f"{MODEL}.lora_adapter_path", (None,), "lora"),
    (f"{ROLLOUT}.dtype", ("bfloat16",), "not_bf16"),
    *((f"{fsdp}.dtype", _BF16, "not_bf16") for fsdp in _FSDP),
    *((f"{fsdp}.mixed_precision.param_dtype", _BF16, "not_bf16") for fsdp in _FSDP),
    *((f"{fsdp}.model_dtype", ("fp32", "float32", *_BF16), "not_bf16") for fsdp in _FSDP),
    (f"{ROLLOUT}.quantization", (None,), "other_quantization"),
    *((f"{ROLLOUT}.engine_kwargs.{name}.quantization", (None,), "other_quantization") for name in _SAMPLERS),
    (f"{ACTOR}.fsdp_config.qat.enable", (False,), "other_quantization"),
    (f"{ACTOR}.megatron.qat.enable", (False,), "other_quantization"),
    (f"{ACTOR}.qat.enable", (False,), "other_quantization"),
    (f"{MODEL}.use_liger", (False,), "other_expert_kernels"),
    (f"{ROLLOUT}.name", _SAMPLERS, "other_sampler"),
    (f"{ROLLOUT}.disaggregation.enabled", (False,), "other_sampler"),
    (f"{ROLLOUT}.checkpoint_engine.backend", ("naive", "nccl", "nixl"), "other_transport"),
    (f"{ROLLOUT}.pipeline_model_parallel_size", (1,), "sampler_parallel"),
    (f"{ROLLOUT}.data_parallel_size", (1,), "sampler_parallel"),
    (f"{MODEL}.mtp.enable", (False,), "speculative_decoding"),
    (f"{ACTOR}.calculate_sum_pi_squared", (False,), "blocks_strict"),
    (f"{ACTOR}.use_prefix_grouper", (False,), "blocks_strict"),
    (f"{MODEL}.tiled_mlp.enabled", (False,), "blocks_strict"),
    (f"{ROLLOUT}.enable_rollout_routing_replay", (False,), "blocks_strict"),
    ("distillation.enabled", (False,), "blocks_strict"),
    ("trainer.v1.trainer_mode", ("sync",), "stale_rollouts"),
    (f"{ROLLOUT}.top_p", (1,), "modified_distribution"),
    (f"{ROLLOUT}.top_k", (-1, 0), "modified_distribution"),
    (f"{ROLLOUT}.repetition_penalty", (1,), "modified_distribution"),
    (f"{ROLLOUT}.do_sample", (True,), "modified_distribution"),
    # A custom loop can pass penalties per request, or edit the context.
    (f"{ROLLOUT}.agent.agent_loop_config_path", (None,), "custom_loop"),
    (f"{ROLLOUT}.agent.agent_loop_manager_class", (None,), "custom_loop"),
    (f"{ROLLOUT}.agent.default_agent_loop", ("single_turn_agent",), "custom_loop"),
    (f"{ROLLOUT}.multi_turn.enable", (False,), "custom_loop"),
]
# The same, under each role's `megatron`.
_MEGATRON_RULES: list[tuple[str, tuple[Any, ...], Kind]] = [
    ("dtype", _BF16, "not_bf16"),
    ("vanilla_mbridge", (False,), "other_learner"),
    ("use_megatron_fsdp", (False,), "other_learner"),
    ("dynamic_context_parallel", (False,), "other_learner"),
]


def plain(config: Any, key: str) -> Any:
    """A key's value as plain Python, or None."""
    value = OmegaConf.select(config, key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def engine_key(config: Any) -> str:
    return f"{ROLLOUT}.engine_kwargs.{plain(config, f'{ROLLOUT}.name')}"


def megatron_roles(config: Any) -> list[str]:
    roles = (ACTOR, REF) if need_reference_policy(config) else (ACTOR,)
    return [role for role in roles if plain(config, f"{role}.strategy") == "megatron"]


def was_given(key: str, overrides: Sequence[str]) -> bool:
    return any(override.lstrip("+").partition("=")[0] == key for override in overrides)


def read_launch(config: Any, overrides: Sequence[str]) -> Launch:
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    ranks = rollout.tensor_model_parallel_size
    return Launch(
        model_config=_model_config(config),
        features=[*_features(config), *_megatron_features(config)],
        trust_remote_code=plain(config, f"{MODEL}.trust_remote_code"),
        sampler_memory=card_memory(rollout.gpu_memory_utilization),
        sampler_ranks=ranks,
        sampler_ranks_chosen=ranks != DEFAULT_SAMPLER_TP
        or was_given(SAMPLER_TP, overrides)
        or rollout.expert_parallel_size > 1,
        resumed_config=_resumed_config(config.trainer, actor.strategy),
        updates_per_rollout=-(-config.data.train_batch_size // actor.ppo_mini_batch_size) * actor.ppo_epochs,
        learner="megatron" if actor.strategy == "megatron" else "transformers",
        environment=_environment(config),
        has_ratio_pass=config.trainer.v1.trainer_mode == "sync"
        and not plain(config, "algorithm.rollout_correction.bypass_mode"),
    )


def _environment(config: Any) -> dict[str, Any]:
    return {**os.environ, **(plain(config, ENVIRONMENT) or {})}


def _broken(config: Any, rules: Iterable[tuple[str, tuple[Any, ...], Kind]]) -> Iterator[Feature]:
    for key, harmless, kind in rules:
        value = plain(config, key)
        if value is not None and value not in harmless:
            yield Feature(kind, f"{key}={value}", "remove it" if harmless[0] is None else f"set it to {harmless[0]}")


def _megatron_features(config: Any) -> Iterator[Feature]:
    for role in megatron_roles(config):
        engine = f"{role}.megatron"
        yield Feature("blocks_strict", f"{role}.strategy=megatron", "use fsdp2")
        yield from _broken(config, ((f"{engine}.{key}", off, kind) for key, off, kind in _MEGATRON_RULES))
        # Left unset, it follows the size for the other layers.
        size = plain(config, f"{engine}.expert_tensor_parallel_size") or plain(
            config, f"{engine}.tensor_model_parallel_size"
        )
        yield from config_features({"expert_tensor_parallel_size": size}, f"{engine}.")
        key = f"{engine}.override_transformer_config"
        yield from config_features(plain(config, key) or {}, f"{key}.")
    key = f"{ROLLOUT}.enable_rollout_routing_replay"
    if ACTOR in megatron_roles(config) and plain(config, key) and plain(config, _REPLAY) != "R3":
        remedy = f"Megatron would ignore the routes, so set {_REPLAY}=R3"
        yield Feature("other_learner", f"{key}=True", remedy)


def _features(config: Any) -> Iterator[Feature]:
    yield from _broken(config, _RULES)
    rollout = config.actor_rollout_ref.rollout
    # vLLM raises smaller temperatures to this, or samples greedily.
    if rollout.temperature < 0.01:
        yield Feature("modified_distribution", f"{ROLLOUT}.temperature={rollout.temperature}", "use 0.01 or more")
    if rollout.name == "vllm" and rollout.logprobs_mode != "processed_logprobs":
        setting = f"{ROLLOUT}.logprobs_mode={rollout.logprobs_mode}"
        yield Feature("modified_distribution", setting, "set it to processed_logprobs")
    if rollout.name == "sglang" and rollout.enable_rollout_routing_replay:
        remedy = "verl cannot read this SGLang's routes, so use vLLM or strict alignment"
        yield Feature("other_sampler", f"{ROLLOUT}.enable_rollout_routing_replay=True", remedy)
    if rollout.name in _SAMPLERS:
        key = engine_key(config)
        yield from engine_features(rollout.name, plain(config, key) or {}, _environment(config), f"{key}.")


def model_overrides(config: Any) -> dict[str, Any]:
    overrides = plain(config, f"{MODEL}.override_config") or {}
    return overrides.get("model_config", overrides)


def _model_config(config: Any) -> Any:
    model = config.actor_rollout_ref.model
    path = model.hf_config_path or model.path
    try:
        result = AutoConfig.from_pretrained(copy_to_local(path), trust_remote_code=model.trust_remote_code)
    except (OSError, ValueError) as error:
        raise SettingError(f"the driver cannot read the config of {MODEL}.path={path}: {error}") from None
    update_model_config(result, model_overrides(config))
    return result


def _resumed_config(trainer: Any, strategy: str) -> Path | None:
    if trainer.resume_mode == "disable":
        return None
    auto = trainer.resume_mode == "auto"
    folder = find_latest_ckpt_path(os.path.abspath(trainer.default_local_dir)) if auto else trainer.resume_from_path
    model = "actor/model" if strategy == "megatron" else "actor"
    return Path(folder, model, "huggingface", "config.json") if folder else None
