"""Mixtral: the plainest family. Its router always renormalizes."""

from typing import Any

from ..blocks import Description, Layer
from . import common


def describe(config: Any) -> Description:
    def layer(index: int) -> Layer:
        moe = common.moe(config, config.num_local_experts, config.intermediate_size, renormalize=True)
        return common.layer(config, common.attention(config, index), moe)

    return common.model(config, "Mixtral", [layer(index) for index in range(config.num_hidden_layers)])
