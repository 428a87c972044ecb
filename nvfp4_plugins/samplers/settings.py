"""The start-up checks that the sampler adapters share. A trainer's driver uses them too, so no engine is imported."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .. import record
from ..errors import SettingError
from ..models.layout import check_unquantized, layer_index
from ..plugins.alignment import align
from ..plugins.launch import Feature, Kind
from ..ranks import check_heads
from ..spec import ExecutionSpec

Rule = tuple[Kind, str, tuple[Any, ...], str]
"""A feature's kind, the argument, the values that leave the feature off, and the remedy."""
# An engine may start with these. `hidden_method` is among them, as an engine that gets here has found our method.
_TOLERATED = (
    "blocks_strict",
    "blocks_delta_net",
    "8bit_cache",
    "blocks_8bit_cache",
    "modified_distribution",
    "hidden_method",
    "exact_speculation",
    "mtp",
    "mtp_from_another_checkpoint",
)


def find_features(rules: Iterable[Rule], given: Mapping[str, Any], prefix: str) -> list[Feature]:
    """Returns a feature for each rule whose argument is given with a value that switches it on."""
    return [
        Feature(kind, f"{prefix}{name}={given[name]}", remedy)
        for kind, name, harmless, remedy in rules
        if given.get(name) is not None and given[name] not in harmless
    ]


def cache_features(given: Mapping[str, Any], prefix: str) -> list[Feature]:
    """Returns the feature for `kv_cache_dtype`. Strict alignment replaces 8-bit types, and supports no smaller one."""
    dtype = str(given.get("kv_cache_dtype") or "auto")
    setting = f"{prefix}kv_cache_dtype={dtype}"
    if "fp8" in dtype or dtype.startswith("int8"):
        return [Feature("8bit_cache", setting, "remove it")]
    if dtype not in ("auto", "bf16", "bfloat16"):
        return [Feature("blocks_strict", setting, "remove it: strict has a BF16 cache and an 8-bit one")]
    return []


def hidden_plugin(variable: str, environment: Mapping[str, str], patched: bool) -> Iterator[Feature]:
    """Yields a feature if an engine's allow-list of plugins hides our method and no patch has built it in."""
    allowed = environment.get(variable)
    if allowed is not None and record.METHOD not in map(str.strip, allowed.split(",")) and not patched:
        yield Feature(
            "hidden_method", f"{variable}={allowed}", f"add {record.METHOD} to it, or run `nvfp4 patch apply`"
        )


def settle_spec(config: Any, features: Sequence[Feature], ranks: int) -> tuple[ExecutionSpec, str]:
    """Returns the spec that an engine with `ranks` ranks runs for a transformers config, and a line to announce it.

    Raises `SettingError` if the model, the number of ranks or a feature is unsupported.
    """
    check_unquantized(config)
    check_heads(config, ranks)
    for feature in features:
        if feature.kind not in _TOLERATED:
            raise SettingError(f"{feature.setting} is not supported with {record.METHOD}: {feature.remedy}")
    recorded = record.recorded_spec(config)
    spec, lines = align(recorded or ExecutionSpec(), config, features, vendors=True)
    if recorded and recorded.kv_cache != spec.kv_cache:
        lines.append(f"this changes the policy that the model records, which has kv_cache={recorded.kv_cache}")
    line = "; ".join(lines)
    if changes := [str(feature) for feature in features if feature.kind == "modified_distribution"]:
        line += f"; the log-probabilities can differ from a learner's because of {', '.join(changes)}"
    return spec, f"nvfp4: spec {spec.fingerprint}, {line}"


def restore_rope(config: Any, original: Any) -> bool:
    """Restores the RoPE entries that an override dropped from the checkpoint's config. Returns whether it had to.

    An engine's override replaces all of `rope_parameters`, whereas `rope_scaling` in config.json keeps these entries.
    """
    text, before = config.get_text_config(), getattr(original.get_text_config(), "rope_parameters", None) or {}
    rope = getattr(text, "rope_parameters", None) or {}
    lost = {
        key: getattr(text, key, None) or before[key]
        for key in ("rope_theta", "partial_rotary_factor")
        if key in before and rope.get(key) is None
    }
    if not lost and ("rope_type" in rope or "rope_type" not in before):
        return False
    text.rope_parameters = {"rope_type": rope.get("type", "default"), **rope, **lost}
    return True


def accept_layer(prefix: str, activation: str, foreign: Mapping[str, bool]) -> int:
    """Returns the layer index of an engine's expert module, or raises `SettingError` if our experts cannot run it.

    `foreign` maps a description of each unsupported behaviour to whether the module has it.
    """
    index = layer_index(prefix)
    reasons = {"is outside the decoder layers": index is None, f"uses {activation}, not SiLU": activation != "silu"}
    for reason, holds in {**reasons, **foreign}.items():
        if holds:
            raise SettingError(f"the experts of this model are not supported: {prefix} {reason}")
    assert index is not None
    return index
