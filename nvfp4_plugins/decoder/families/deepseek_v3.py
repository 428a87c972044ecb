"""DeepSeek-V3, Kimi-K2 and Moonlight: latent attention, a grouped sigmoid router with a bias, and shared experts."""

import math
from collections.abc import Sequence
from typing import Any

from ..blocks import Description, LatentAttention, Layer, Linear, Norm
from . import common, glm4_moe

_LATENT_EPS = 1e-6
"""As in the published code and in transformers, the latents' norms do not follow `rms_norm_eps`."""


def _sharpening(rope: dict[str, Any]) -> float:
    """YaRN's `mscale_all_dim` scales whole queries and keys, and not only their rotated parts."""
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
        return 1.0
    return (0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1) ** 2


def _attention(config: Any, index: int) -> LatentAttention:
    width, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
    rank, q_rank = config.kv_lora_rank, config.q_lora_rank
    plain, rotated, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    return LatentAttention(
        "self_attn",
        index,
        heads,
        rank,
        plain,
        rotated,
        value,
        Linear("q_b_proj" if q_rank else "q_proj", q_rank or width, heads * (plain + rotated), heads),
        Linear("kv_a_proj_with_mqa", width, rank + rotated, None, bias),
        Norm("kv_a_layernorm", rank, _LATENT_EPS),
        Linear("kv_b_proj", rank, heads * (plain + value), heads),
        Linear("o_proj", heads * value, width, None, bias),
        Linear("q_a_proj", width, q_rank, None, bias) if q_rank else None,
        Norm("q_a_layernorm", q_rank, _LATENT_EPS) if q_rank else None,
        bool(config.rope_interleave),
        _sharpening(config.rope_parameters),
    )


def model(config: Any, prefix: str, dense: Sequence[bool]) -> Description:
    """Describes a model with latent attention. `dense` tells for each layer whether it has an MLP in place of
    experts.
    """

    def layer(index: int) -> Layer:
        mlp = common.mlp(config, "mlp", config.intermediate_size) if dense[index] else glm4_moe.moe(config)
        return common.layer(config, _attention(config, index), mlp)

    layers = [layer(index) for index in range(config.num_hidden_layers)]
    return common.model(config, prefix, layers, endings=glm4_moe.ENDINGS)


def describe(config: Any) -> Description:
    dense = [index < config.first_k_dense_replace for index in range(config.num_hidden_layers)]
    return model(config, "DeepseekV3", dense)
