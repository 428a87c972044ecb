"""What vLLM's engine arguments mean for us. A learner's driver reads this too, so it imports no vLLM."""

import json
from collections.abc import Mapping
from typing import Any

from ...plugins.hookspecs import Feature, Kind
from ...sequences import KEY_TILE

_PARALLEL = ("tensor", "pipeline", "data", "decode_context", "prefill_context")


def engine_features(arguments: Mapping[str, Any], environment: Mapping[str, str], prefix: str = "") -> list[Feature]:
    """`prefix` is what the host calls the engine's arguments."""
    given = {name.replace("-", "_"): value for name, value in arguments.items() if value is not None}
    compilation = given.get("compilation_config") or {}
    compilation = json.loads(compilation) if isinstance(compilation, str) else compilation
    given["compilation_config.mode"] = compilation.get("mode")

    rules: list[tuple[Kind, str, tuple[Any, ...], str]] = [
        *(("sampler_parallel", f"{way}_parallel_size", (1,), "set it to 1") for way in _PARALLEL),
        ("lora", "enable_lora", (False,), "remove it"),
        ("not_bf16", "dtype", ("bfloat16", "auto"), "set it to bfloat16"),
        ("speculative_decoding", "speculative_config", (), "remove it"),
        ("blocks_strict", "attention_backend", ("auto",), "remove it: strict has its own attention"),
        ("blocks_strict", "kv_cache_dtype", ("auto", "bfloat16"), "remove it: strict needs a BF16 cache"),
        ("blocks_strict", "compilation_config.mode", (0, "NONE"), "remove it: strict runs CUDA graphs uncompiled"),
        ("blocks_strict", "model_impl", ("auto", "vllm"), "remove it: strict has its own model class"),
        ("blocks_strict", "worker_cls", ("auto",), "remove it: strict has its own worker"),
        ("blocks_strict", "block_size", tuple(range(KEY_TILE, 4097, KEY_TILE)), f"use a multiple of {KEY_TILE}"),
        ("modified_distribution", "logits_processors", ([],), "remove it"),
    ]
    features = [
        Feature(kind, f"{prefix}{name}={given[name]}", remedy)
        for kind, name, harmless, remedy in rules
        if given.get(name) is not None and given[name] not in harmless
    ]
    if environment.get("VLLM_USE_V2_MODEL_RUNNER") == "1":
        features.append(Feature("blocks_strict", "VLLM_USE_V2_MODEL_RUNNER=1", "unset it: V2 has its own log-softmax"))
    return features
