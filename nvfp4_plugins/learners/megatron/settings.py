"""Finds the fields of Megatron's `TransformerConfig` that our experts or the strict decoder cannot support."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ...decoder.blocks import Body, DeltaNet
from ...plugins.launch import Feature
from ...samplers.settings import Rule, find_features

STRICT_FAMILIES = (
    "qwen3_moe",
    "glm4_moe",
    "olmoe",
    "deepseek_v3",
    "glm4_moe_lite",
    "qwen3_next",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
)
"""The families for which the strict decoder is tested on the model that Megatron-Bridge builds."""

_RULES: list[Rule] = [
    ("not_bf16", "fp16", (False,), "set it to False"),
    ("other_quantization", "fp8", (), "remove it"),
    ("other_quantization", "fp4", (), "remove it"),
    ("other_quantization", "quant_recipe", (), "remove it"),
    ("other_quantization", "use_kitchen", (False,), "set it to False"),
    ("other_quantization", "moe_dispatch_fwd_dtype", ("bf16",), "set it to bf16"),
    ("split_experts", "expert_tensor_parallel_size", (1,), "set it to 1"),
    ("split_experts", "expert_gtp_weight_remat_size", (1,), "set it to 1"),
    ("split_experts", "expert_tensor_parallel_num_weight_shards", (1,), "set it to 1"),
    ("other_experts", "add_bias_linear", (False,), "set it to False"),
    ("other_experts", "gated_linear_unit", (True,), "set it to True"),
    ("other_experts", "glu_linear_offset", (0,), "set it to 0"),
    ("other_experts", "activation_func_clamp_value", (), "remove it"),
    ("other_experts", "activation_func_tanh_clamp_scale", (), "remove it"),
    ("other_experts", "moe_apply_probs_on_input", (False,), "set it to False"),
    ("other_experts", "moe_latent_size", (), "remove it"),
    ("other_experts", "moe_mlp_glu_interleave_size", (), "remove it"),
    ("other_experts", "moe_expert_capacity_factor", (), "remove it"),
    ("other_experts", "moe_expert_rank_capacity_factor", (), "remove it"),
    ("other_expert_kernels", "moe_megakernel_backend", (), "remove it"),
    ("other_expert_kernels", "moe_ncclep_zero_copy", (False,), "set it to False"),
    ("other_expert_kernels", "moe_single_grouped_weight", (False,), "set it to False"),
    ("other_expert_kernels", "moe_virtual_expert_load_balance", (False,), "set it to False"),
    # These rely on work that only Transformer Engine's own forward and backward passes schedule.
    ("other_learner", "delay_wgrad_compute", (False,), "set it to False"),
    ("other_learner", "overlap_dispatch_backward_with_experts_wgrad", (False,), "set it to False"),
    ("other_learner", "overlap_moe_expert_parallel_comm", (False,), "set it to False"),
    ("other_learner", "moe_paged_stash", (False,), "set it to False"),
    ("other_learner", "cuda_graph_impl", ("none",), "set it to none"),
]
# Only Megatron's own forward pass implements these, so any other value rules out strict alignment.
_STRICT_RULES: list[Rule] = [
    ("blocks_strict", "mla_down_proj_fusion", (False,), "set it to False"),
    ("blocks_strict", "hidden_dropout", (0,), "set it to 0"),
    ("blocks_strict", "attention_dropout", (0,), "set it to 0"),
    ("blocks_strict", "fp32_residual_connection", (False,), "set it to False"),
    ("blocks_strict", "use_mup", (False,), "set it to False"),
    ("blocks_strict", "qk_clip", (False,), "set it to False"),
    ("blocks_strict", "cpu_offloading", (False,), "set it to False"),
    ("blocks_strict", "fine_grained_activation_offloading", (False,), "set it to False"),
    ("blocks_strict", "defer_embedding_wgrad_compute", (False,), "set it to False"),
    ("blocks_strict", "gtp_weight_remat_size", (1,), "set it to 1"),
    ("blocks_strict", "hybrid_context_parallel", (False,), "set it to False"),
]
_OFFLOADED = ("expert_fc1", "moe_act", "fused_group_mlp")
# Prefixes of the fields that change what the model computes. The sampler takes those from `config.json`.
_ARCHITECTURE = (
    *("rotary_", "rope_", "yarn_", "position_embedding_type", "seq_len_interpolation_factor"),
    *("no_rope_freq", "mscale", "beta_fast", "beta_slow", "original_max_position_embeddings"),
    *("layernorm_epsilon", "layernorm_zero_centered_gamma", "qk_l2_norm", "apply_residual_connection_post_layernorm"),
    *("softmax_scale", "softmax_type", "window_", "share_embeddings_and_output_weights", "moe_input_jitter_eps"),
    *(f"moe_router_{name}" for name in ("topk", "pre_softmax", "score_function", "num_groups", "group_topk", "force_")),
)


def config_features(fields: Mapping[str, Any], prefix: str = "") -> Iterator[Feature]:
    """Yields the features that our experts cannot support. `fields` may be a whole config or a user's overrides."""
    yield from find_features(_RULES, fields, prefix)
    function = fields.get("activation_func")
    if (activation := getattr(function, "__name__", function)) not in (None, "silu"):
        yield Feature("other_experts", f"{prefix}activation_func={activation}", "set it to silu")
    modules = fields.get("offload_modules") if fields.get("fine_grained_activation_offloading") else None
    if offloaded := [name for name in modules or () if name in _OFFLOADED]:
        yield Feature("other_learner", f"{prefix}offload_modules={modules}", f"take {offloaded[0]} out")


def override_features(overrides: Mapping[str, Any], prefix: str) -> Iterator[Feature]:
    """Yields `config_features` of a user's overrides, and the overrides that change only the learner's model."""
    yield from config_features(overrides, prefix)
    for name, value in overrides.items():
        if name.startswith(_ARCHITECTURE):
            yield Feature("modified_distribution", f"{prefix}{name}={value}", "set it in the model's config.json")
            yield Feature("blocks_strict", f"{prefix}{name}={value}", "set it in the model's config.json")


def reference_features(overrides: Mapping[str, Any], actors: Mapping[str, Any], prefix: str) -> Iterator[Feature]:
    """Yields `config_features` of the reference model's overrides, and those that make it differ from the actor."""
    yield from config_features(overrides, prefix)
    for name, value in overrides.items():
        if name.startswith(_ARCHITECTURE) and (name not in actors or actors[name] != value):
            yield Feature("other_reference", f"{prefix}{name}={value}", "remove it")
            yield Feature("blocks_strict_reference", f"{prefix}{name}={value}", "remove it")


def strict_obstacles(fields: Mapping[str, Any], body: Body, prefix: str = "") -> Iterator[Feature]:
    """Yields the settings that rule out strict alignment for this `body`. `fields` are as for `config_features`."""
    yield from find_features(_STRICT_RULES, fields, prefix)
    if body.mixers(DeltaNet):
        yield from find_features([("blocks_strict", "mtp_num_layers", (0,), "set it to 0")], fields, prefix)
    balancing = fields.get("moe_router_load_balancing_type") or "none"
    # An auxiliary loss changes only the gradient. The other kinds of load balancing change the routes.
    kinds = [balancing] if isinstance(balancing, str) else balancing
    if not all(kind.endswith(("none", "aux_loss")) for kind in kinds):
        yield Feature("blocks_strict", f"{prefix}moe_router_load_balancing_type={balancing}", "set it to none")
    tensor, context = (fields.get(f"{kind}_parallel_size") or 1 for kind in ("tensor_model", "context"))
    if tensor > 1 and not fields.get("sequence_parallel"):
        yield Feature("blocks_strict", f"{prefix}sequence_parallel=False", "set it to True")
    mixers = [layer.attention for layer in body.layers]
    heads = math.gcd(*(mixer.key_heads if isinstance(mixer, DeltaNet) else mixer.heads for mixer in mixers))
    if heads % (tensor * context):
        setting = f"{prefix}tensor_model_parallel_size={tensor} with context_parallel_size={context}"
        yield Feature("blocks_strict", setting, f"the ranks share whole heads, so their product must divide {heads}")
