"""Qwen3.5-MoE as it is published: the text model beside a vision tower, which strict does not run."""

import dataclasses
from typing import Any

from ..blocks import Description, Multimodal
from . import qwen3_5_moe_text

_CLASS = "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeModel"


def describe(config: Any) -> Description:
    text = qwen3_5_moe_text.describe(config.text_config)
    base = Multimodal("model", dataclasses.replace(text.body, name="language_model"), "visual")
    return dataclasses.replace(text, base=base, classes={**text.classes, Multimodal: (_CLASS,)})
