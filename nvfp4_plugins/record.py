"""Stores a spec in a model's config, so that `config.json` carries it into every checkpoint and export."""

import copy
from collections.abc import Mapping
from typing import Any

from .errors import SettingError
from .spec import ExecutionSpec

KEY = "nvfp4"
FORMAT_VERSION = 1
METHOD = "nvfp4_plugins"
"""The name of our quantization method in vLLM and SGLang. It runs the spec that the config records."""
STRICT_ARCHITECTURE = "Nvfp4StrictForCausalLM"
"""The name of the model class that engines run under strict alignment."""
HYBRID_ARCHITECTURE = "Nvfp4StrictHybridForCausalLM"
"""The name of the strict model class for models with gated delta nets."""
EXPORT_VERSION = 1


def make_record(spec: ExecutionSpec) -> dict[str, Any]:
    """Builds the config's `nvfp4` entry for a spec."""
    return {"version": FORMAT_VERSION, "spec": spec.to_dict()}


def read_record(record: object) -> ExecutionSpec:
    """Parses the config's `nvfp4` entry. Raises SettingError if it is malformed or of another format version."""
    if not isinstance(record, Mapping) or "spec" not in record:
        raise SettingError(f"the {KEY!r} entry of the model's config holds no spec: restore or remove it")
    if record.get("version") != FORMAT_VERSION:
        raise SettingError(f"the model's {KEY!r} record has version {record.get('version')!r}: upgrade nvfp4-plugins")
    return ExecutionSpec.from_dict(record["spec"])


def recorded_spec(config: Any) -> ExecutionSpec | None:
    """The spec that a transformers config records, if any."""
    record = getattr(config, KEY, None)
    return None if record is None else read_record(record)


def export_quantization(spec: ExecutionSpec) -> dict[str, Any]:
    """Builds an export's `quantization_config`. Engines without the plugin reject its unknown `quant_method`."""
    return {"quant_method": METHOD, "version": EXPORT_VERSION, "spec": spec.to_dict()}


def is_our_quantization(entry: object) -> bool:
    """Whether a `quantization_config` was built by `export_quantization`."""
    return isinstance(entry, Mapping) and entry.get("quant_method") == METHOD


def is_export(config: Any) -> bool:
    """Whether a transformers config belongs to a checkpoint that `nvfp4 export` packed."""
    return is_our_quantization(getattr(config, "quantization_config", None))


def check_quantization(entry: Mapping[str, Any], spec: ExecutionSpec) -> None:
    """Raises SettingError unless an export's `quantization_config` describes the same policy as `spec`.

    The engine may still choose its own `alignment` and `tensor_cores`, and may turn on the 8-bit KV cache.
    """
    if entry.get("version") != EXPORT_VERSION:
        raise SettingError(f"the export has format version {entry.get('version')!r}: upgrade nvfp4-plugins")
    exported = ExecutionSpec.from_dict(entry.get("spec"))
    # The packed weights do not depend on the cache, so an engine may be asked for the 8-bit one.
    exported = exported.replace(kv_cache="int8") if spec.kv_cache == "int8" else exported
    if differences := exported.replace(alignment=spec.alignment, tensor_cores=spec.tensor_cores).differences(spec):
        raise SettingError(
            f"the export's spec is not the engine's ({differences}): keep the export's, or export again with --nvfp4"
        )


def as_trained(config: Any) -> Any:
    """Returns the config of the model that an export was made from. Any other config is returned unchanged."""
    if not is_export(config):
        return config
    check_quantization(config.quantization_config, recorded_spec(config) or ExecutionSpec())
    trained = copy.deepcopy(config)
    # Some engines copy it into the text config.
    for part in (trained, trained.get_text_config()):
        vars(part).pop("quantization_config", None)
    return trained
