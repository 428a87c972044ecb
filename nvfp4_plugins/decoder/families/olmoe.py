"""OLMoE: one norm spans all heads of the queries, another those of the keys, and a config may clip them."""

from typing import Any

from ..blocks import Description, Layer
from . import common


def describe(config: Any) -> Description:
    def layer(index: int) -> Layer:
        bias, clip = config.attention_bias, config.clip_qkv
        attention = common.attention(config, index, bias=bias, output_bias=bias, norms="projection", clip=clip)
        moe = common.moe(config, config.num_experts, config.intermediate_size, renormalize=config.norm_topk_prob)
        return common.layer(config, attention, moe)

    return common.model(config, "Olmoe", [layer(index) for index in range(config.num_hidden_layers)])
