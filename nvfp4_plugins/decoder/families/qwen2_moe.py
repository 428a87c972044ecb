"""Qwen2-MoE: queries, keys and values have biases, and a gated shared expert runs beside the routed ones."""

from typing import Any

from ..blocks import Description, Layer, Linear
from . import common


def is_dense(config: Any, index: int) -> bool:
    """Whether layer `index` has an MLP in place of experts."""
    return index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step != 0 or not config.num_experts


def describe(config: Any) -> Description:
    def layer(index: int) -> Layer:
        attention = common.attention(config, index, bias=config.qkv_bias)
        if is_dense(config, index):
            return common.layer(config, attention, common.mlp(config, "mlp", config.intermediate_size))
        moe = common.moe(
            config,
            config.num_experts,
            config.moe_intermediate_size,
            shared=common.mlp(config, "shared_expert", config.shared_expert_intermediate_size),
            shared_gate=Linear("shared_expert_gate", config.hidden_size, 1, None),
            renormalize=config.norm_topk_prob,
        )
        return common.layer(config, attention, moe)

    return common.model(config, "Qwen2Moe", [layer(index) for index in range(config.num_hidden_layers)])
