"""The settings in verl's config that matter to quantized experts, or to the gap between learner and sampler."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from verl.trainer.ppo.utils import need_reference_policy

from ...plugins.launch import Feature, Kind
from ...samplers import engine_features
from ...samplers.settings import Rule, find_features
from ...samplers.vllm.arguments import speculation_features
from ..megatron.settings import config_features, override_features, reference_features
from .keys import ACTOR, MODEL, REF, ROLLOUT, engine_arguments, engine_key, plain

_SAMPLERS = ("vllm", "sglang")
_BF16 = ("bf16", "bfloat16")
_FSDP = (f"{ACTOR}.fsdp_config", f"{REF}.fsdp_config")
_REPLAY = f"{ACTOR}.megatron.router_replay.mode"

# `rollout.do_sample` and `rollout.repetition_penalty` are missing because verl's V1 trainers do not apply them.
_RULES: list[Rule] = [
    ("lora", f"{MODEL}.lora_rank", (0,), "set it to 0"),
    ("lora", f"{MODEL}.lora.rank", (0,), "set it to 0"),
    ("lora", f"{MODEL}.lora_adapter_path", (), "remove it"),
    ("not_bf16", f"{ROLLOUT}.dtype", ("bfloat16",), "set it to bfloat16"),
    *(("not_bf16", f"{fsdp}.dtype", _BF16, "set it to bf16") for fsdp in _FSDP),
    *(("not_bf16", f"{fsdp}.mixed_precision.param_dtype", _BF16, "set it to bf16") for fsdp in _FSDP),
    *(("not_bf16", f"{fsdp}.model_dtype", ("fp32", "float32", *_BF16), "set it to fp32") for fsdp in _FSDP),
    ("other_quantization", f"{ROLLOUT}.quantization", (), "remove it"),
    *(("other_quantization", f"{ROLLOUT}.engine_kwargs.{name}.quantization", (), "remove it") for name in _SAMPLERS),
    *(
        ("other_quantization", f"{owner}.qat.enable", (False,), "set it to False")
        for owner in (f"{ACTOR}.fsdp_config", f"{ACTOR}.megatron", ACTOR, ROLLOUT)
    ),
    ("other_expert_kernels", f"{MODEL}.use_liger", (False,), "set it to False"),
    ("other_sampler", f"{ROLLOUT}.name", _SAMPLERS, "set it to vllm"),
    ("other_sampler", f"{ROLLOUT}.disaggregation.enabled", (False,), "set it to False"),
    ("other_transport", f"{ROLLOUT}.checkpoint_engine.backend", ("naive", "nccl", "nixl"), "set it to naive"),
    ("sampler_parallel", f"{ROLLOUT}.pipeline_model_parallel_size", (1,), "set it to 1"),
    ("blocks_strict", f"{ACTOR}.calculate_sum_pi_squared", (False,), "set it to False"),
    ("blocks_strict", f"{ACTOR}.use_prefix_grouper", (False,), "set it to False"),
    ("blocks_strict", f"{MODEL}.tiled_mlp.enabled", (False,), "set it to False"),
    ("blocks_strict", f"{ROLLOUT}.enable_rollout_routing_replay", (False,), "set it to False"),
    *(
        ("blocks_delta_net", f"{owner}.ulysses_sequence_parallel_size", (1,), "set it to 1")
        for owner in (ACTOR, REF, *_FSDP)
    ),
    ("blocks_strict", "distillation.enabled", (False,), "set it to False"),
    ("stale_rollouts", "trainer.v1.trainer_mode", ("sync",), "set it to sync"),
    # The later parts of a batch are then scored after the first part's updates.
    ("stale_rollouts", "trainer.v1.sync.parameter_sync_step", (1,), "set it to 1"),
    # A custom replay buffer can keep rollouts for later steps. verl's own discards what it oversampled.
    ("stale_rollouts", "trainer.v1.sampler.custom_sampler.path", (), "remove it"),
    ("stale_rollouts", "skip.rollout_tq.enable", (False,), "set it to False"),
    ("truncation", f"{ROLLOUT}.top_p", (1,), "set it to 1"),
    ("truncation", f"{ROLLOUT}.top_k", (-1, 0), "set it to -1"),
    # A custom loop can pass penalties per request, or edit the context.
    ("custom_loop", f"{ROLLOUT}.agent.agent_loop_config_path", (), "remove it"),
    ("custom_loop", f"{ROLLOUT}.agent.agent_loop_manager_class", (), "remove it"),
    ("custom_loop", f"{ROLLOUT}.agent.default_agent_loop", ("single_turn_agent",), "set it to single_turn_agent"),
    ("custom_loop", f"{ROLLOUT}.multi_turn.enable", (False,), "set it to False"),
]
# These keys are under each role's `megatron`.
_MEGATRON_RULES: list[Rule] = [
    ("not_bf16", "dtype", _BF16, "set it to bf16"),
    ("other_learner", "vanilla_mbridge", (False,), "set it to False"),
    ("other_learner", "use_megatron_fsdp", (False,), "set it to False"),
    ("other_learner", "dynamic_context_parallel", (False,), "set it to False"),
]
# Engine arguments that make the sampler read or build another model than the one in `model.path`.
_OTHER_MODEL = {
    "vllm": ("hf_config_path", "model_class_overrides", "disable_sliding_window"),
    "sglang": ("model_path", "decrypted_config_file"),
}


def megatron_roles(config: Any) -> list[str]:
    """Returns the config keys of the roles, actor and reference, that run on Megatron in this job."""
    roles = (ACTOR, REF) if need_reference_policy(config) else (ACTOR,)
    return [role for role in roles if plain(config, f"{role}.strategy") == "megatron"]


def drafts_with_mtp(config: Any) -> bool:
    """Returns whether verl's own settings make the sampler speculate with multi-token prediction."""
    return bool(plain(config, f"{ROLLOUT}.mtp.enable") and plain(config, f"{ROLLOUT}.mtp.enable_rollout"))


def read_features(config: Any, environment: Mapping[str, str]) -> Iterator[Feature]:
    """Yields the features that verl's config, the engine's arguments and the environment switch on."""
    yield from _switched_on(config, _RULES)
    if plain(config, f"{ROLLOUT}.agent.agent_loop_manager_class"):
        # Only a manager that is not verl's default one replays these dumps.
        yield from _switched_on(config, [("stale_rollouts", "skip.rollout.enable", (False,), "set it to False")])
    if plain(config, f"{ROLLOUT}.name") in _SAMPLERS:
        yield from _sampler_features(config, environment)
    yield from _megatron_features(config)


def _switched_on(config: Any, rules: Sequence[Rule], prefix: str = "") -> list[Feature]:
    return find_features(rules, {key: plain(config, prefix + key) for _, key, _, _ in rules}, prefix)


def _sampler_features(config: Any, environment: Mapping[str, str]) -> Iterator[Feature]:
    rollout, engine, arguments = config.actor_rollout_ref.rollout, engine_key(config), engine_arguments(config)
    if drafts_with_mtp(config):
        yield from _mtp_features(config, arguments.pop("speculative_config", None))
    yield from engine_features(rollout.name, arguments, environment, f"{engine}.")
    for name in _OTHER_MODEL[rollout.name]:
        if arguments.get(name):
            yield Feature("other_model", f"{engine}.{name}={arguments[name]}", f"remove it, and change {MODEL} instead")
    # vLLM clamps smaller temperatures up to this value, or samples greedily.
    if rollout.temperature < 0.01:
        yield Feature("modified_distribution", f"{ROLLOUT}.temperature={rollout.temperature}", "use 0.01 or more")

    if rollout.data_parallel_size > 1:
        setting = f"{ROLLOUT}.data_parallel_size={rollout.data_parallel_size}"
        if rollout.name != "vllm":
            yield Feature("sampler_parallel", setting, "set it to 1, or use vLLM")
        else:
            yield Feature("data_parallel", setting, "set it to 1")

    if rollout.name == "sglang":
        if rollout.enable_rollout_routing_replay:
            remedy = "verl cannot read this SGLang's routes, so use vLLM or strict alignment"
            yield Feature("other_sampler", f"{ROLLOUT}.enable_rollout_routing_replay=True", remedy)
        return
    if "config" in arguments:
        remedy = "the driver cannot check the arguments in a file, so give each under engine_kwargs"
        yield Feature("other_sampler", f"{engine}.config={arguments['config']}", remedy)
    owner = engine if "logprobs_mode" in arguments else ROLLOUT
    # Without a value vLLM returns the log-probabilities before temperature.
    if (mode := arguments.get("logprobs_mode", rollout.logprobs_mode)) != "processed_logprobs":
        kind: Kind = "no_logprobs" if str(mode).endswith("logits") else "modified_distribution"
        yield Feature(kind, f"{owner}.logprobs_mode={mode}", "set it to processed_logprobs")


def _mtp_features(config: Any, overrides: Any) -> list[Feature]:
    """Returns the features of the `speculative_config` that verl makes of its MTP settings and the user's overrides."""
    owner = MODEL if plain(config, f"{MODEL}.mtp.enable_rollout") else ROLLOUT
    switch = Feature("exact_speculation", f"{owner}.mtp.enable_rollout=True", "set it to False")
    if plain(config, f"{ROLLOUT}.name") != "vllm":
        return [switch._replace(kind="speculative_decoding", remedy="set it to False, or use vLLM")]
    overrides = json.loads(overrides) if isinstance(overrides, str) else overrides or {}
    given = {**overrides, "method": overrides.get("method") or plain(config, f"{ROLLOUT}.mtp.method")}
    return speculation_features(given, f"{engine_key(config)}.", switch)


def _megatron_features(config: Any) -> Iterator[Feature]:
    actors: Mapping[str, Any] = {}
    for role in megatron_roles(config):
        engine = f"{role}.megatron"
        yield from _switched_on(config, _MEGATRON_RULES, f"{engine}.")
        # If it is unset, the experts' tensor parallel size follows that of the other layers.
        size = plain(config, f"{engine}.expert_tensor_parallel_size") or plain(
            config, f"{engine}.tensor_model_parallel_size"
        )
        yield from config_features({"expert_tensor_parallel_size": size}, f"{engine}.")
        key = f"{engine}.override_transformer_config"
        overrides = plain(config, key) or {}
        if role == ACTOR:
            actors = overrides
            yield from override_features(overrides, f"{key}.")
        else:
            yield from reference_features(overrides, actors, f"{key}.")
    key = f"{ROLLOUT}.enable_rollout_routing_replay"
    if ACTOR in megatron_roles(config) and plain(config, key) and plain(config, _REPLAY) != "R3":
        remedy = f"Megatron would ignore the routes, so set {_REPLAY}=R3"
        yield Feature("other_learner", f"{key}=True", remedy)
