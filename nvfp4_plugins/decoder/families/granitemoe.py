"""Granite-MoE: constants scale the embeddings, the attention scores, each branch and the logits."""

from typing import Any

from ..blocks import Description, Layer, Moe
from . import common


def describe(config: Any) -> Description:
    def layer(index: int) -> Layer:
        bias, multiplier = config.attention_bias, config.attention_multiplier
        attention = common.attention(config, index, bias=bias, output_bias=bias, multiplier=multiplier)
        names = "block_sparse_moe", "router"
        moe = common.moe(config, config.num_local_experts, config.intermediate_size, names=names, renormalize=True)
        return common.layer(config, attention, moe, config.residual_multiplier)

    return common.model(
        config,
        "GraniteMoe",
        [layer(index) for index in range(config.num_hidden_layers)],
        endings={Moe: ("MoE",)},
        embedding_scale=config.embedding_multiplier,
        logits_divisor=config.logits_scaling,
    )
