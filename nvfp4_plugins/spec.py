"""The spec: every setting that affects the numerical results, in one value that learner and sampler share."""

import dataclasses
import functools
import hashlib
import json
import math
import os
import reprlib
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, get_args

import yaml

from .errors import SettingError, unknown
from .yaml_text import read_yaml

FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 * 1024

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "minite": {"bf16_last_layers": 0.0, "backward": "original"},
    "miles": {"weight_scale": "expert", "four_over_six": True},
    "w4a16": {"activation_scale": "none"},
    "fast": {"activation_scale": "none", "four_over_six": True, "bf16_last_layers": 0.0, "kv_cache": "int8"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExecutionSpec:
    """The arithmetic of a run. `docs/arithmetic.md` defines each field."""

    weight_scale: Literal["row", "expert", "none"] = "row"
    activation_scale: Literal["row", "tensor", "none"] = "row"
    four_over_six: bool = False
    backward: Literal["dequantized", "original"] = "dequantized"
    bf16_last_layers: float = 0.15
    swiglu_cast: Literal["before", "after"] = "before"
    router_weight: Literal["after_fc2", "before_fc2"] = "after_fc2"
    kv_cache: Literal["bf16", "int8"] = "bf16"
    tensor_cores: Literal["auto", "16bit"] = "auto"
    alignment: Literal["auto", "strict", "experts", "quantizer"] = "auto"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, choices = getattr(self, field.name), get_args(field.type)
            if choices and value not in choices:
                raise SettingError(f"{field.name}={reprlib.repr(value)} is not one of {', '.join(choices)}")
        if not isinstance(self.four_over_six, bool):
            raise SettingError(f"four_over_six={reprlib.repr(self.four_over_six)} is neither true nor false")
        share = self.bf16_last_layers
        if type(share) not in (int, float) or not 0 <= share < 1:
            shown = reprlib.repr(share)
            raise SettingError(f"bf16_last_layers={shown} is not a share of the layers: write 0.15 for 15%, below 1")
        if self.weight_scale == "none" and self.activation_scale != "none":
            raise SettingError("weight_scale=none keeps the experts in BF16: set activation_scale=none too")
        # Adding 0.0 gives 0, 0.0 and -0.0 one fingerprint.
        object.__setattr__(self, "bf16_last_layers", share + 0.0)
        object.__setattr__(self, "_key", json.dumps(self.to_dict(), sort_keys=True))

    @classmethod
    def preset(cls, name: str = "default", **changes: Any) -> "ExecutionSpec":
        """Returns a preset with some fields changed. Raises SettingError for an unknown preset, field or value."""
        if not isinstance(name, str) or name not in PRESETS:
            raise unknown("preset", name if isinstance(name, str) else reprlib.repr(name), PRESETS)
        return cls(**PRESETS[name]).replace(**changes)

    def replace(self, /, **changes: Any) -> "ExecutionSpec":
        """Returns a copy with some fields changed. Raises SettingError for an unknown field or value."""
        for name in changes:
            if name not in FIELDS:
                raise unknown("spec key", name, FIELDS)
        return dataclasses.replace(self, **changes)

    @property
    def key(self) -> str:
        """The spec as canonical JSON. Torch operators take this string because they cannot take objects."""
        return self._key  # type: ignore[attr-defined]

    @staticmethod
    @functools.cache
    def from_key(key: str) -> "ExecutionSpec":
        """Rebuilds a spec from its `key`."""
        return ExecutionSpec.from_dict(json.loads(key))

    @property
    def fingerprint(self) -> str:
        """A short hash that is equal for equal specs, in any process."""
        return hashlib.sha256(self.key.encode()).hexdigest()[:16]

    def describe(self) -> str:
        """Summarizes the spec in one line, such as `W4A4 experts (preset default): one weight scale per row, ...`."""
        parts = []
        if self.quantized:
            parts.append(f"one weight scale per {self.weight_scale}")
            if self.activation_scale != "none":
                parts.append(f"one activation scale per {'token' if self.activation_scale == 'row' else 'batch'}")
            if self.four_over_six:
                parts.append("four-over-six")
            share = self.bf16_last_layers
            parts.append(f"last {share * 100:g}% of layers in BF16" if share else "all layers")
        if self.kv_cache == "int8":
            parts.append("8-bit KV cache")
        default = ExecutionSpec()
        for name in ("backward", "swiglu_cast", "router_weight", "tensor_cores", "alignment"):
            if (value := getattr(self, name)) != getattr(default, name):
                parts.append(f"{name}={value}")
        # A preset leaves open how the two sides are aligned, and on which tensor cores they run.
        policy = self.replace(alignment="auto", tensor_cores="auto")
        preset = "".join(f" (preset {name})" for name in PRESETS if self.preset(name) == policy)
        kind = "BF16" if not self.quantized else "W4A16" if self.activation_scale == "none" else "W4A4"
        return f"{kind} experts{preset}" + (f": {', '.join(parts)}" if parts else "")

    @property
    def quantized(self) -> bool:
        return self.weight_scale != "none"

    @property
    def may_run_natively(self) -> bool:
        """Whether our kernels use the FP4 tensor cores on a GPU that has them."""
        own_kernels = self.alignment != "quantizer" and not self.reference_only
        return self.tensor_cores == "auto" and self.activation_scale == "row" and own_kernels

    @property
    def reference_only(self) -> list[str]:
        """The chosen settings that exist to reproduce other systems. They have no kernels, so the reference runs."""
        foreign = {"activation_scale": "tensor", "swiglu_cast": "after", "router_weight": "before_fc2"}
        return [f"{name}={value}" for name, value in foreign.items() if getattr(self, name) == value]

    def unquantized(self) -> "ExecutionSpec":
        """Returns the same spec with BF16 experts."""
        return self.replace(weight_scale="none", activation_scale="none")

    def for_layer(self, index: int, layers: int) -> "ExecutionSpec":
        """Returns the spec of decoder layer `index` out of `layers`, which is unquantized in the last layers."""
        # Use exact fractions, because in floating point 0.29 * 100 is below 29.
        kept = math.floor(Fraction(str(self.bf16_last_layers)) * layers)
        return self if index < layers - kept else self.unquantized()

    def differences(self, other: "ExecutionSpec") -> str:
        """Lists the fields that differ, for an error message. The text is empty if the specs are equal."""
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in FIELDS)
        return ", ".join(f"{name}={ours} against {theirs}" for name, ours, theirs in pairs if ours != theirs)

    def to_dict(self) -> dict[str, Any]:
        """Returns the stored form: the format version and the fields."""
        fields = dataclasses.asdict(self)
        # Omit the default, so that specs stored without this field keep their fingerprints.
        if self.kv_cache == "bf16":
            del fields["kv_cache"]
        return {"version": FORMAT_VERSION, **fields}

    @classmethod
    def from_dict(cls, data: object) -> "ExecutionSpec":
        """Reads what `to_dict` wrote, or a `preset` with the fields that differ from it."""
        if not isinstance(data, Mapping) or not data:
            raise SettingError("a spec is a mapping of keys to values, such as `preset: miles`")
        fields = {str(name): value for name, value in data.items()}
        version = fields.pop("version", FORMAT_VERSION)
        if type(version) is not int:
            shown = reprlib.repr(version)
            raise SettingError(f"spec version {shown} is not a whole number: write `version: {FORMAT_VERSION}`")
        if version != FORMAT_VERSION:
            raise SettingError(f"spec version {version!r} is not {FORMAT_VERSION}: upgrade nvfp4-plugins to read it")
        return cls.preset(fields.pop("preset", "default")).replace(**fields)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False)

    @classmethod
    def from_yaml(cls, text: str | bytes) -> "ExecutionSpec":
        return cls.from_dict(read_yaml(text))

    @classmethod
    def load(cls, path: str | Path) -> "ExecutionSpec":
        """Reads a YAML spec file. Raises SettingError if it is unreadable, too large or invalid."""
        try:
            with open(os.path.expanduser(path), "rb") as file:
                text = file.read(MAX_FILE_BYTES + 1)
            if len(text) > MAX_FILE_BYTES:
                raise SettingError(f"larger than {MAX_FILE_BYTES // 1024} KiB")
            return cls.from_yaml(text)
        except (OSError, ValueError) as error:
            raise SettingError(f"spec file {path}: {error}") from None

    @classmethod
    def from_options(cls, options: Mapping[str, str], base: "ExecutionSpec | None" = None) -> "ExecutionSpec":
        """Builds a spec from command-line options. `preset` or `spec` (a file) replaces `base`; other keys set
        fields.
        """
        fields: dict[str, Any] = dict(options)
        if "preset" in fields and "spec" in fields:
            raise SettingError("give preset or spec, not both: a spec file can name its preset")
        if "spec" in fields:
            base = cls.load(fields.pop("spec"))
        elif "preset" in fields or base is None:
            base = cls.preset(fields.pop("preset", "default"))
        if "four_over_six" in fields:
            fields["four_over_six"] = parse_switch("four_over_six", fields["four_over_six"])
        if "bf16_last_layers" in fields:
            try:
                fields["bf16_last_layers"] = float(fields["bf16_last_layers"])
            except ValueError:
                raise SettingError(f"bf16_last_layers={fields['bf16_last_layers']!r}: write 0.15 for 15%") from None
        return base.replace(**fields)


FIELDS = tuple(field.name for field in dataclasses.fields(ExecutionSpec))
OPTIONS = ("preset", "spec", *FIELDS)


def parse_switch(name: str, text: str) -> bool:
    """Parses `true` or `false`, in any case. Raises SettingError for other text."""
    if text.lower() not in ("true", "false"):
        raise SettingError(f"{name}={text!r} is neither true nor false")
    return text.lower() == "true"
