"""The settings of verl's Megatron engine that rule strict alignment out."""

from collections.abc import Iterator
from typing import Any

from ...plugins.launch import Feature
from .features import megatron_roles


def megatron_obstacles(config: Any, model_config: Any) -> Iterator[Feature]:
    for role in megatron_roles(config):
        yield Feature("blocks_strict", f"{role}.strategy=megatron", "use fsdp2")
