"""GLM-4-MoE (GLM-4.5 and later): a grouped sigmoid router with a bias, shared experts, and RoPE on part of a head."""

from typing import Any

from ..blocks import Description, Experts, Layer, Moe, Router
from . import common

# transformers 5.9 calls the experts NaiveMoe.
ENDINGS: dict[Any, tuple[str, ...]] = {Moe: ("MoE",), Router: ("TopkRouter",), Experts: ("Experts", "NaiveMoe")}


def moe(config: Any) -> Moe:
    """Builds the MoE layer that GLM-4-MoE and DeepSeek-V3 share."""
    groups = config.n_group, config.topk_group
    return common.moe(
        config,
        config.n_routed_experts,
        config.moe_intermediate_size,
        shared=common.mlp(config, "shared_experts", config.moe_intermediate_size * config.n_shared_experts),
        renormalize=config.norm_topk_prob,
        scoring="sigmoid",
        bias="e_score_correction_bias",
        groups=groups if groups[1] < groups[0] else None,
        scale=config.routed_scaling_factor,
    )


def describe(config: Any) -> Description:
    def layer(index: int) -> Layer:
        norms: Any = "head" if config.use_qk_norm else None
        attention = common.attention(config, index, bias=config.attention_bias, norms=norms)
        if index < config.first_k_dense_replace:
            return common.layer(config, attention, common.mlp(config, "mlp", config.intermediate_size))
        return common.layer(config, attention, moe(config))

    layers = [layer(index) for index in range(config.num_hidden_layers)]
    return common.model(config, "Glm4Moe", layers, endings=ENDINGS)
