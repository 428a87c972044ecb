"""Finds the features in SGLang's server arguments. A trainer's driver uses this too, so it does not import SGLang."""

from collections.abc import Mapping
from typing import Any

from ... import record
from ...patching import is_applied
from ...plugins.launch import Feature
from ...sequences import KEY_TILE
from ..settings import Rule, cache_features, find_features, hidden_plugin
from .patch_points import SPECULATION_RELEASE, can_speculate

ALGORITHM = "NVFP4_SUFFIX"
"""The name of our drafts among SGLang's speculative algorithms."""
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

_NO_MODEL = f"remove it, as {ALGORITHM} has no draft model"
_EXACT = "remove it, as a token is accepted only if it was sampled"
_DRAFT_SETTINGS: list[tuple[str, tuple[Any, ...], str]] = [
    ("speculative_draft_model_path", (), _NO_MODEL),
    ("speculative_draft_load_format", (), _NO_MODEL),
    ("speculative_eagle_topk", (1,), "remove it, as drafts are chains and not trees"),
    ("speculative_num_steps", (), "set speculative_num_draft_tokens in its place"),
    ("speculative_num_draft_tokens", tuple(range(2, KEY_TILE + 1)), f"use a number from 2 to {KEY_TILE}"),
    ("speculative_adaptive", (False,), f"remove it, as {ALGORITHM} chooses each draft's length already"),
    ("speculative_accept_threshold_single", (1,), _EXACT),
    ("speculative_accept_threshold_acc", (1,), _EXACT),
    *(
        (name, (False, "null"), "remove it, or speculative_algorithm")
        for name in ("enable_mixed_chunk", "enable_hierarchical_cache", "enable_pdmux", "disaggregation_mode")
    ),
]
_DRAFT_RULES: list[Rule] = [("speculative_decoding", *setting) for setting in _DRAFT_SETTINGS]
NAMES = "kv_cache_dtype", "speculative_algorithm", *(rule[1] for rule in RULES + _DRAFT_RULES)
"""The arguments that `engine_features` reads."""


def _speculation(given: Mapping[str, Any], prefix: str) -> list[Feature]:
    if (algorithm := given.get("speculative_algorithm")) is None:
        return []
    setting = f"{prefix}speculative_algorithm={algorithm}"
    if not can_speculate():
        return [Feature("speculative_decoding", setting, f"remove it, or use SGLang {SPECULATION_RELEASE}")]
    if str(algorithm).upper() != ALGORITHM:
        return [Feature("speculative_decoding", setting, f"set it to {ALGORITHM}, or remove it")]
    return [
        *find_features(_DRAFT_RULES, given, prefix),
        Feature("exact_speculation", setting, "remove it"),
        # A rejected draft would stay in a delta net's state.
        Feature("blocks_delta_net", setting, "remove it"),
    ]


def engine_features(arguments: Mapping[str, Any], environment: Mapping[str, str], prefix: str = "") -> list[Feature]:
    """Returns the features that SGLang's arguments and environment switch on. `prefix` is used in messages."""
    given = {name.replace("-", "_"): value for name, value in arguments.items()}
    features = find_features(RULES, given, prefix) + cache_features(given, prefix) + _speculation(given, prefix)
    if environment.get(raw := "SGLANG_RETURN_ORIGINAL_LOGPROB", "").lower() in ("1", "true", "yes", "y"):
        features.append(Feature("modified_distribution", f"{raw}={environment[raw]}", "unset it"))
    # SGLang treats an empty allow-list as allowing every plugin.
    allowed = {name: value for name, value in environment.items() if value}
    return [*features, *hidden_plugin("SGLANG_PLUGINS", allowed, is_applied("sglang"))]
