"""Finds the features in vLLM's engine arguments. A trainer's driver uses this too, so it does not import vLLM."""

import json
from collections.abc import Mapping
from typing import Any

from ...patching import is_applied
from ...plugins.launch import Feature
from ...sequences import KEY_TILE
from ..settings import Rule, cache_features, find_features, hidden_plugin
from .patch_points import has_v1_runner

_PARALLEL = ("pipeline", "data", "decode_context", "prefill_context")
_RULES: list[Rule] = [
    *(("sampler_parallel", f"{way}_parallel_size", (1,), "set it to 1") for way in _PARALLEL),
    ("sampler_parallel", "enable_eplb", (False,), "remove it"),
    ("sampler_parallel", "enable_ep_weight_filter", (False,), "remove it"),
    ("lora", "enable_lora", (False,), "remove it"),
    ("not_bf16", "dtype", ("bfloat16", "auto"), "set it to bfloat16"),
    ("blocks_strict", "attention_backend", ("auto",), "remove it: strict has its own attention"),
    ("blocks_strict", "compilation_config.mode", (0, "NONE"), "remove it: strict runs CUDA graphs uncompiled"),
    ("blocks_strict", "model_impl", ("auto", "vllm"), "remove it: strict has its own model class"),
    ("blocks_strict", "worker_cls", ("auto",), "remove it: strict has its own worker"),
    ("blocks_strict", "enable_return_routed_experts", (False,), "remove it: strict needs no replay"),
    ("blocks_strict", "block_size", tuple(range(KEY_TILE, 4097, KEY_TILE)), f"use a multiple of {KEY_TILE}"),
    ("blocks_8bit_cache", "kv_cache_dtype_skip_layers", ([],), "remove it: every layer has the same cache"),
    ("modified_distribution", "logits_processors", ([],), "remove it"),
]
_MTP_RULES: list[Rule] = [
    *(
        ("speculative_decoding", name, (), "remove it: the MTP layer runs as the policy does")
        for name in ("quantization", "moe_backend", "attention_backend", "kv_cache_dtype", "max_model_len")
    ),
    ("speculative_decoding", "draft_tensor_parallel_size", (), "remove it: the MTP layer runs on the policy's ranks"),
    ("speculative_decoding", "draft_sample_method", ("greedy",), "remove it: our verifier suits greedy drafts"),
    ("speculative_decoding", "rejection_sample_method", ("standard",), "remove it: strict has its own verifier"),
    ("speculative_decoding", "parallel_drafting", (False,), "remove it"),
    ("speculative_decoding", "use_local_argmax_reduction", (False,), "remove it"),
]


def speculation_features(given: Any, prefix: str, switch: Feature | None = None) -> list[Feature]:
    """Returns the features of a `speculative_config`. `switch` is a trainer's own setting that made that config."""
    if not given:
        return []
    given, prefix = json.loads(given) if isinstance(given, str) else given, f"{prefix}speculative_config."
    method = given.get("method")
    switch = switch or Feature("exact_speculation", f"{prefix}method={method}", "remove speculative_config")
    if not has_v1_runner():
        return [Feature("speculative_decoding", switch.setting, f"{switch.remedy}, or use vLLM 0.24 or 0.29")]
    if method not in ("ngram", "custom_class", "mtp"):
        return [Feature("speculative_decoding", switch.setting, f"use mtp, ngram or custom_class, or {switch.remedy}")]
    if method != "mtp":
        return [switch]
    mtp = switch._replace(kind="mtp_from_another_checkpoint" if given.get("model") else "mtp")
    return [switch, mtp, *find_features(_MTP_RULES, given, prefix)]


def engine_features(arguments: Mapping[str, Any], environment: Mapping[str, str], prefix: str = "") -> list[Feature]:
    """Returns the features that vLLM's arguments and environment switch on. `prefix` is used in messages."""
    given = {name.replace("-", "_"): value for name, value in arguments.items()}
    compilation = given.get("compilation_config") or {}
    compilation = json.loads(compilation) if isinstance(compilation, str) else compilation
    given["compilation_config.mode"] = compilation.get("mode")
    features = find_features(_RULES, given, prefix) + cache_features(given, prefix)
    features += speculation_features(given.get("speculative_config"), prefix)
    limits = given.get("limit_mm_per_prompt") or {}
    if any((json.loads(limits) if isinstance(limits, str) else limits).values()):
        features.append(Feature("blocks_strict", f"{prefix}limit_mm_per_prompt={limits}", "strict runs text only"))
    if environment.get(routing := "VLLM_MOE_ROUTING_SIMULATION_STRATEGY"):
        features.append(Feature("modified_distribution", f"{routing}={environment[routing]}", "unset it"))
    return [*features, *hidden_plugin("VLLM_PLUGINS", environment, is_applied("vllm"))]
