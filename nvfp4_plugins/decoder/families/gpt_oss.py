"""gpt-oss: attention with sinks, every other layer with a window, and experts with biases and a clamped activation."""

import dataclasses
from typing import Any

from ...operands import Clamp
from ..blocks import Description, Layer, Moe
from . import common


def describe(config: Any) -> Description:
    window, bias = config.sliding_window, config.attention_bias
    # Older releases of transformers have these as constants.
    clamp = Clamp(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))

    def layer(index: int) -> Layer:
        attention = dataclasses.replace(
            common.attention(config, index, bias=bias, output_bias=bias),
            window=window if config.layer_types[index] == "sliding_attention" else None,
            sinks=True,
        )
        sizes = config.num_local_experts, config.intermediate_size
        moe = common.moe(config, *sizes, names=("mlp", "router"), renormalize=True, biased=True)
        experts = dataclasses.replace(moe.experts, biased=True, transposed=True, clamp=clamp)
        return common.layer(config, attention, dataclasses.replace(moe, experts=experts))

    layers = [layer(index) for index in range(config.num_hidden_layers)]
    return common.model(config, "GptOss", layers, endings={Moe: ("MLP",)})
