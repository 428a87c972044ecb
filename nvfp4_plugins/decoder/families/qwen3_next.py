"""Qwen3-Next: most layers have a gated delta net in place of attention, which is gated. Norms are zero-centred."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..blocks import Body, Convolution, DeltaNet, Description, Layer, Linear, Mlp, Moe, Norm, Rope
from . import common, qwen2_moe

# transformers 5.9 uses flash-linear-attention's equivalent module if that is installed. In flash-linear-attention 0.6
# the module moved into `norm`.
_FUSED_NORMS = tuple(f"fla.modules.{folder}fused_norm_gate.FusedRMSNormGated" for folder in ("", "norm."))


def _delta_net(config: Any, index: int, grouped: bool) -> DeltaNet:
    width, size = config.hidden_size, config.linear_value_head_dim
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    channels = 2 * key_heads * config.linear_key_head_dim + heads * size
    outputs = {"qkv": channels, "z": heads * size, "b": heads, "a": heads}
    if grouped:
        outputs = {"qkvz": channels + heads * size, "ba": 2 * heads}
    return DeltaNet(
        "linear_attn",
        index,
        key_heads,
        heads,
        size,
        tuple(Linear(f"in_proj_{name}", width, count, key_heads) for name, count in outputs.items()),
        grouped,
        Convolution("conv1d", channels, config.linear_conv_kernel_dim),
        Norm("norm", size, config.rms_norm_eps),
        Linear("out_proj", heads * size, width, None),
    )


def moe(config: Any, renormalize: bool) -> Moe:
    """Builds the MoE layer, with a gated shared expert, that Qwen3-Next and Qwen3.5-MoE share."""
    return common.moe(
        config,
        config.num_experts,
        config.moe_intermediate_size,
        shared=common.mlp(config, "shared_expert", config.shared_expert_intermediate_size),
        shared_gate=Linear("shared_expert_gate", config.hidden_size, 1, None),
        renormalize=renormalize,
    )


def model(config: Any, prefix: str, mlps: Sequence[Mlp | Moe], grouped: bool, text: str = "") -> Description:
    """Describes a hybrid model. `text` precedes `Model` and `RotaryEmbedding` in the family's class names."""

    def layer(index: int) -> Layer:
        if config.layer_types[index] == "linear_attention":
            return common.layer(config, _delta_net(config, index, grouped), mlps[index], centred=True)
        bias = config.attention_bias
        attention = common.attention(config, index, bias=bias, output_bias=bias, norms="head", centred=True, gated=True)
        return common.layer(config, attention, mlps[index], centred=True)

    endings = {
        Body: (f"{text}Model",),
        Rope: (f"{text}RotaryEmbedding",),
        Norm: ("RMSNorm", "RMSNormGated"),
        DeltaNet: ("GatedDeltaNet",),
    }
    found = common.model(config, prefix, [layer(index) for index in range(len(mlps))], endings=endings, centred=True)
    return dataclasses.replace(found, classes={**found.classes, Norm: (*found.classes[Norm], *_FUSED_NORMS)})


def describe(config: Any) -> Description:
    def mlp(index: int) -> Mlp | Moe:
        if qwen2_moe.is_dense(config, index):
            return common.mlp(config, "mlp", config.intermediate_size)
        return moe(config, config.norm_topk_prob)

    return model(config, "Qwen3Next", [mlp(index) for index in range(config.num_hidden_layers)], grouped=True)
