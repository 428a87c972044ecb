"""The settings of verl's Megatron engine that rule strict alignment out."""

from collections.abc import Iterator
from typing import Any

from ...decoder import mtp
from ...decoder.blocks import DeltaNet, LatentAttention
from ...decoder.families import describe
from ...decoder.obstacles import in_config
from ...models.layout import transformers_config
from ...plugins.launch import Feature
from ..megatron.settings import STRICT_FAMILIES, strict_obstacles
from .features import megatron_roles
from .keys import MODEL, plain

_LAYOUT = ("tensor_model_parallel_size", "context_parallel_size", "sequence_parallel")


def megatron_obstacles(config: Any, model_config: Any) -> Iterator[Feature]:
    """Yields a `blocks_strict` feature for each setting or model property that strict cannot run on Megatron."""
    roles, family = megatron_roles(config), model_config.model_type
    if not roles or in_config(model_config):  # an obstacle in the model's config is announced elsewhere
        return
    if family not in STRICT_FAMILIES:
        remedy = f"use fsdp2, as under Megatron strict covers {', '.join(STRICT_FAMILIES)}"
        yield Feature("blocks_strict", f"{roles[0]}.strategy=megatron with {family}", remedy)
        return
    body = describe(transformers_config(model_config)).body
    if any(block.q_down is None for block in body.mixers(LatentAttention)):
        remedy = "use fsdp2, as Megatron would put a further norm before the queries"
        yield Feature("blocks_strict", f"{roles[0]}.strategy=megatron with q_lora_rank=None", remedy)
    if plain(config, f"{MODEL}.mtp.enable") and (mtp.obstacle(model_config) or body.mixers(DeltaNet)):
        yield Feature("blocks_strict", f"{MODEL}.mtp.enable=True", "set it to False")
    for role in roles:
        engine = f"{role}.megatron"
        if (mode := plain(config, f"{engine}.router_replay.mode")) not in (None, "disabled"):
            yield Feature("blocks_strict", f"{engine}.router_replay.mode={mode}", "set it to disabled")
        overrides = dict(plain(config, f"{engine}.override_transformer_config") or {})
        layout = {name: overrides.pop(name, plain(config, f"{engine}.{name}")) for name in _LAYOUT}
        yield from strict_obstacles(layout, body, f"{engine}.")
        yield from strict_obstacles(overrides, body, f"{engine}.override_transformer_config.")
