"""Finds the features in SGLang's server arguments. A trainer's driver uses this too, so it does not import SGLang."""

from collections.abc import Mapping
from typing import Any

from ... import record
from ...patching import is_applied
from ...plugins.launch import Feature
from ...sequences import KEY_TILE
from ..settings import Rule, cache_features, find_features, hidden_plugin

_OWN_ATTENTION = "remove it: strict has its own attention"
RULES: list[Rule] = [
    *(("sampler_parallel", f"{way}_size", (1,), "set it to 1") for way in ("pp", "dp", "moe_dp", "attn_dp", "attn_cp")),
    ("sampler_parallel", "moe_a2a_backend", ("none",), "remove it"),
    ("sampler_parallel", "enable_dp_attention", (False,), "remove it"),
    ("sampler_parallel", "enable_eplb", (False,), "remove it"),
    ("other_expert_kernels", "moe_runner_backend", ("auto", "triton"), "remove it"),
    ("other_expert_kernels", "kt_weight_path", (), "remove it"),
    ("other_quantization", "torchao_config", ("",), "remove it"),
    ("lora", "enable_lora", (False,), "remove it"),
    ("lora", "lora_paths", ([],), "remove it"),
    ("not_bf16", "dtype", ("bfloat16", "auto"), "set it to bfloat16"),
    ("speculative_decoding", "speculative_algorithm", (), "remove it"),
    *(
        ("blocks_strict", f"{phase}attention_backend", (record.METHOD,), _OWN_ATTENTION)
        for phase in ("", "prefill_", "decode_")
    ),
    ("blocks_strict", "page_size", tuple(range(KEY_TILE, 4097, KEY_TILE)), f"use a multiple of {KEY_TILE}"),
    ("blocks_strict", "model_impl", ("auto", "sglang"), "remove it: strict has its own model class"),
    ("blocks_strict", "enable_torch_compile", (False,), "remove it: strict runs CUDA graphs uncompiled"),
    ("blocks_strict", "enable_fp32_lm_head", (False,), "remove it: strict has its own head"),
    ("blocks_strict", "enable_deterministic_inference", (False,), "remove it: strict is batch-invariant already"),
    ("blocks_strict", "rl_on_policy_target", (), "remove it: strict matches the learner already"),
    ("blocks_strict", "enable_custom_logit_processor", (False,), "remove it: the learner would not apply one"),
    ("blocks_strict", "enable_return_routed_experts", (False,), "remove it: strict needs no replay"),
    ("blocks_delta_net", "enable_multimodal", (False,), "remove it: strict runs text only"),
    ("blocks_delta_net", "enable_hierarchical_cache", (False,), "remove it"),
    ("blocks_delta_net", "enable_unified_memory", (False,), "remove it"),
    ("blocks_delta_net", "disaggregation_mode", ("null",), "remove it"),
    # These copy the cache token by token, but a page of the 8-bit cache is laid out by head.
    ("blocks_8bit_cache", "enable_hierarchical_cache", (False,), "remove it"),
    ("blocks_8bit_cache", "disaggregation_mode", ("null",), "remove it"),
    # These fill in penalties and truncation for every request, or change the model's activations.
    ("modified_distribution", "preferred_sampling_params", ({},), "remove it"),
    ("modified_distribution", "forward_hooks", ([],), "remove it"),
    # A weight update does not empty these stores, so they can return the keys and values of older weights.
    ("modified_distribution", "hicache_storage_backend", (), "remove it"),
    ("modified_distribution", "enable_lmcache", (False,), "remove it"),
]


def engine_features(arguments: Mapping[str, Any], environment: Mapping[str, str], prefix: str = "") -> list[Feature]:
    """Returns the features that SGLang's arguments and environment switch on. `prefix` is used in messages."""
    given = {name.replace("-", "_"): value for name, value in arguments.items()}
    features = find_features(RULES, given, prefix) + cache_features(given, prefix)
    if environment.get(raw := "SGLANG_RETURN_ORIGINAL_LOGPROB", "").lower() in ("1", "true", "yes", "y"):
        features.append(Feature("modified_distribution", f"{raw}={environment[raw]}", "unset it"))
    # SGLang treats an empty allow-list as allowing every plugin.
    allowed = {name: value for name, value in environment.items() if value}
    return [*features, *hidden_plugin("SGLANG_PLUGINS", allowed, is_applied("sglang"))]
