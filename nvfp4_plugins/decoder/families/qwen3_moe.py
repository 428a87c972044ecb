"""Qwen3-MoE: each head of the queries and keys has a norm, and a config may make some layers dense."""

from typing import Any

from ..blocks import Description, Layer
from . import common
from .qwen2_moe import is_dense


def describe(config: Any) -> Description:
    def layer(index: int) -> Layer:
        bias = config.attention_bias
        attention = common.attention(config, index, bias=bias, output_bias=bias, norms="head")
        if is_dense(config, index):
            return common.layer(config, attention, common.mlp(config, "mlp", config.intermediate_size))
        moe = common.moe(config, config.num_experts, config.moe_intermediate_size, renormalize=config.norm_topk_prob)
        return common.layer(config, attention, moe)

    return common.model(config, "Qwen3Moe", [layer(index) for index in range(config.num_hidden_layers)])
