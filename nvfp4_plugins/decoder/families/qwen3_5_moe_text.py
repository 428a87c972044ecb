"""Qwen3.5-MoE without its vision tower: Qwen3-Next's layers, with one linear for each input of a delta net.

For text, the three axes of its multimodal RoPE have the same positions, so it equals plain RoPE.
"""

from typing import Any

from ..blocks import Description
from . import qwen3_next


def describe(config: Any) -> Description:
    mlps = [qwen3_next.moe(config, renormalize=True) for _ in range(config.num_hidden_layers)]
    return qwen3_next.model(config, "Qwen3_5Moe", mlps, grouped=False, text="Text")
