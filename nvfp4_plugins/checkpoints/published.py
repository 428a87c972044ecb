"""Recognises the quantized forms in which models are published, by their config alone."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from .. import record
from ..errors import SettingError
from ..models.layout import EXPORTED
from ..models.loading import first_line
from ..models.remote_code import drop_remote_code

FP8, MXFP4, INT4 = "block FP8", "MXFP4", "INT4"
_KEY = "quantization_config"


class Published(NamedTuple):
    """A quantized checkpoint: its format (`FP8`, `MXFP4` or `INT4`), its config and the folder that holds it."""

    form: str
    settings: dict[str, Any]
    """Its `quantization_config`."""
    config: Any
    """The config of the same model in BF16."""
    folder: Path


def read_published(model: str) -> Published | None:
    """Identifies the quantization of a folder or hub name. Returns None if its config is unquantized or unreadable.

    Raises SettingError for a format that cannot be decoded.
    """
    try:
        entries = transformers.PretrainedConfig.get_config_dict(model)[0]
        settings = next(filter(None, (part.get(_KEY) for part in _parts(entries))), None)
    except Exception:  # the caller's `load_config` reports the cause
        return None
    if settings is None:
        return None
    try:
        form = _form(settings)
    except (AttributeError, TypeError):
        raise SettingError(f"the {_KEY} in the config.json of {model} is malformed: copy the file again") from None
    remove_quantization(entries)
    if not isinstance(kind := entries.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        raise SettingError(f"transformers {transformers.__version__} does not know the model_type {kind!r} of {model}")
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(entries)
    except Exception as error:  # each config class fails in its own way
        raise SettingError(f"the config.json of {model} is malformed: {first_line(error)}") from None
    path = model if os.path.isfile(model) else transformers.utils.cached_file(model, "config.json")
    return Published(form, settings, config, Path(path).parent)


def remove_quantization(entries: dict[str, Any]) -> None:
    """Turns the entries of a published config.json into those of the same model in BF16, for stock transformers."""
    for part in _parts(entries):
        part.pop(_KEY, None)
    drop_remote_code(entries)


def _parts(entries: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    return entries, entries.get("text_config") or {}


def _form(settings: dict[str, Any]) -> str:
    if record.is_our_quantization(settings):
        raise SettingError(EXPORTED)
    method = settings.get("quant_method")
    if method == "fp8":
        block = settings.get("weight_block_size")
        if not (isinstance(block, list) and len(block) == 2 and all(map(_is_size, block))):
            raise _unknown(f"fp8 with weight_block_size={json.dumps(block)}")
        _expect(method, settings, fmt=("e4m3", None), activation_scheme=("dynamic", None))
        return FP8
    if method == "mxfp4":
        return MXFP4
    if method != "compressed-tensors":
        raise _unknown(f"quant_method={json.dumps(method)}")
    # We apply no rotations or sparsity masks, so a checkpoint that needs them would decode to the wrong weights.
    absent: tuple[Any, ...] = (None, {})
    _expect(method, settings, format=("pack-quantized",), quantization_status=("compressed",))
    _expect(method, settings, transform_config=absent, sparsity_config=absent, kv_cache_scheme=absent)
    groups = settings.get("config_groups").values()  # type: ignore[union-attr]
    for group in groups:
        _expect(method, group, format=("pack-quantized", None), input_activations=absent, output_activations=absent)
        _expect(method, group.get("weights"), type=("int",), num_bits=(4,), strategy=("group",), symmetric=(True,))
        _expect(method, group["weights"], actorder=(None, False, "weight", "static"))
    sizes = [group["weights"].get("group_size") for group in groups]
    if len(set(sizes)) != 1 or not _is_size(sizes[0]):
        raise _unknown(f"{method} with the group sizes {json.dumps(sizes)}")
    return INT4


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value <= 1 << 14


def _expect(method: str, settings: dict[str, Any], **allowed: tuple[Any, ...]) -> None:
    for key, values in allowed.items():
        if (value := settings.get(key)) not in values:
            raise _unknown(f"{method} with {key}" + ("" if isinstance(value, dict) else f"={json.dumps(value)}"))


def _unknown(form: str) -> SettingError:
    known = f"{FP8}, {MXFP4} and compressed-tensors' symmetric {INT4}"
    return SettingError(f"the checkpoint is quantized as {form}, and only {known} can be read: use its BF16 release")
