"""The record of a spec in a model's config, which `config.json` carries into every checkpoint."""

import copy
from collections.abc import Mapping
from typing import Any

from .errors import SettingError
from .spec import ExecutionSpec

KEY = "nvfp4"
FORMAT_VERSION = 1
METHOD = "nvfp4_plugins"
"""The name of the engines' quantization method that runs what the record says."""
STRICT_ARCHITECTURE = "Nvfp4StrictForCausalLM"
"""The name of the model class that engines run under strict alignment."""
HYBRID_ARCHITECTURE = "Nvfp4StrictHybridForCausalLM"
"""The same, for a model with delta nets."""
EXPORT_VERSION = 1


def make_record(spec: ExecutionSpec) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "spec": spec.to_dict()}


def read_record(record: object) -> ExecutionSpec:
    if not isinstance(record, Mapping) or "spec" not in record:
        raise SettingError(f"the {KEY!r} entry of the model's config holds no spec: restore or remove it")
    if record.get("version") != FORMAT_VERSION:
        raise SettingError(f"the model's {KEY!r} record has version {record.get('version')!r}: upgrade nvfp4-plugins")
    return ExecutionSpec.from_dict(record["spec"])


def recorded_spec(config: Any) -> ExecutionSpec | None:
    """The spec that a transformers config records, if any."""
    record = getattr(config, KEY, None)
    return None if record is None else read_record(record)


def make_mark(spec: ExecutionSpec) -> dict[str, Any]:
    """An export's `quantization_config`. An engine without the plugin stops at the method's name."""
    return {"quant_method": METHOD, "version": EXPORT_VERSION, "spec": spec.to_dict()}


def is_mark(mark: object) -> bool:
    return isinstance(mark, Mapping) and mark.get("quant_method") == METHOD


def is_export(config: Any) -> bool:
    return is_mark(getattr(config, "quantization_config", None))


def check_mark(mark: Mapping[str, Any], spec: ExecutionSpec) -> None:
    """Raises unless the export is the policy that `spec` describes. Alignment and kernels are the engine's choice."""
    if mark.get("version") != EXPORT_VERSION:
        raise SettingError(f"the export has format version {mark.get('version')!r}: upgrade nvfp4-plugins")
    exported = ExecutionSpec.from_dict(mark.get("spec"))
    # The packed weights do not depend on the cache, so an engine may be asked for the 8-bit one.
    exported = exported.replace(kv_cache="int8") if spec.kv_cache == "int8" else exported
    if differences := exported.replace(alignment=spec.alignment, tensor_cores=spec.tensor_cores).differences(spec):
        raise SettingError(
            f"the export's spec is not the engine's ({differences}): keep the export's, or export again with --nvfp4"
        )


def as_trained(config: Any) -> Any:
    """For an export, the config of the model that it was made from. Any other config is returned as it is."""
    if not is_export(config):
        return config
    check_mark(config.quantization_config, recorded_spec(config) or ExecutionSpec())
    trained = copy.deepcopy(config)
    # Some engines copy it into the text config.
    for part in (trained, trained.get_text_config()):
        vars(part).pop("quantization_config", None)
    return trained
