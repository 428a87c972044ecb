"""Resolves a spec's alignment and KV cache type, given the features that a launch switches on."""

from collections.abc import Sequence
from typing import Any

from ..decoder import mtp
from ..decoder.families import has_delta_nets, has_latent_attention
from ..errors import SettingError
from ..models.alignment import resolve_alignment
from ..spec import ExecutionSpec
from .launch import Feature


def align(
    spec: ExecutionSpec, config: Any, features: Sequence[Feature], *, vendors: bool = False
) -> tuple[ExecutionSpec, list[str]]:
    """Returns the resolved spec and the lines that announce it.

    Under strict alignment, an engine's 8-bit cache type selects our INT8 cache. Raises `SettingError` if the model or a
    feature needs an alignment that the launch rules out.
    """
    asked = next((feature.setting for feature in features if feature.kind == "8bit_cache"), None)
    kinds: tuple[str, ...] = (
        ("blocks_strict", "blocks_8bit_cache") if asked or spec.kv_cache == "int8" else ("blocks_strict",)
    )
    if has_delta_nets(config):
        kinds += ("blocks_delta_net", "8bit_cache")
    if has_latent_attention(config):
        kinds += ("8bit_cache",)
    obstacles = [str(feature) for feature in features if feature.kind in kinds]
    spec, line = resolve_alignment(spec, config, obstacles, vendors=vendors)
    if config.model_type == "gpt_oss" and spec.alignment != "strict":
        raise SettingError(f"gpt-oss needs strict alignment, as the engines' own model cannot hold our experts; {line}")
    for feature in features:
        if feature.kind == "data_parallel" and spec.alignment != "strict":
            raise SettingError(f"{feature.setting} needs strict alignment: {feature.remedy} ({line})")
        if feature.kind == "exact_speculation" and spec.alignment != "strict":
            raise SettingError(f"{feature.setting} needs strict alignment: {feature.remedy} ({line})")
    for feature in features:
        if feature.kind.startswith("mtp") and (why := mtp.obstacle(config, own_checkpoint=feature.kind == "mtp")):
            raise SettingError(f"{feature.setting} finds no MTP layer, as {why}: {feature.remedy}")
    if not asked:
        return spec, [line]
    if spec.alignment != "strict":
        return spec, [line, f"{asked} stays the engine's own cache, whose rounding the learner does not share"]
    selected = f"{asked} selects kv_cache=int8, an 8-bit cache whose rounding the learner shares"
    return spec.replace(kv_cache="int8"), [line, selected]
