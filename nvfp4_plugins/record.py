"""The record of a spec in a model's config, which `config.json` carries into every checkpoint."""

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
