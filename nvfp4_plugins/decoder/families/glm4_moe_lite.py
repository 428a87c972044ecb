"""GLM-4.7-Flash: DeepSeek-V3's blocks, with a list of the layers that have experts."""

from typing import Any

from ..blocks import Description
from . import deepseek_v3


def describe(config: Any) -> Description:
    return deepseek_v3.model(config, "Glm4MoeLite", [kind != "sparse" for kind in config.mlp_layer_types])
