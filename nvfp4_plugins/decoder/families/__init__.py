"""One file for each model family that strict alignment covers. `docs/families.md` shows how to add one."""

from collections.abc import Callable
from typing import Any

from ..blocks import Description
from . import (
    deepseek_v3,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    granitemoe,
    mixtral,
    olmoe,
    qwen2_moe,
    qwen3_5_moe,
    qwen3_5_moe_text,
    qwen3_moe,
    qwen3_next,
)

FAMILIES: dict[str, Callable[[Any], Description]] = {
    family.__name__.rpartition(".")[2]: family.describe
    for family in (
        qwen3_moe,
        qwen2_moe,
        glm4_moe,
        olmoe,
        mixtral,
        granitemoe,
        qwen3_next,
        qwen3_5_moe,
        qwen3_5_moe_text,
        deepseek_v3,
        glm4_moe_lite,
        gpt_oss,
    )
}
"""Maps a config's `model_type`, which is also the name of the family's file, to its `describe` function."""


def has_delta_nets(config: Any) -> bool:
    """Whether the config's `layer_types` include linear attention."""
    return "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())


def has_latent_attention(config: Any) -> bool:
    """Whether the config has a `kv_lora_rank`, as DeepSeek-V3's family does."""
    return bool(getattr(config.get_text_config(), "kv_lora_rank", None))


def describe(config: Any) -> Description:
    """Returns the blocks of a model. `obstacles.in_config` must have accepted the config."""
    return FAMILIES[config.model_type](config)
