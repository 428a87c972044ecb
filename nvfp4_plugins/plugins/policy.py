"""Decides at start-up which policy a launch trains: its spec and its alignment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import log, record
from ..errors import SettingError
from ..models.layout import check_unquantized, find_experts, layer_count, sampler_bytes, skeleton
from ..ranks import check_heads
from ..spec import OPTIONS, ExecutionSpec, parse_switch
from ..vendors.settings import check_job
from ..yaml_text import read_yaml
from .alignment import align
from .launch import Launch
from .placement import place_sampler
from .resume import resume_conflict


def choose_policy(launch: Launch, options: Mapping[str, str]) -> tuple[ExecutionSpec, dict[str, Any]]:
    """Resolves and announces the launch's spec. Returns it, with the settings that depend on the model.

    Raises `SettingError` if the model, the sampler's layout or the resumed checkpoint does not fit the spec.
    """
    check_unquantized(launch.model_config)
    recorded = record.recorded_spec(launch.model_config)
    # The recorded alignment is only what the earlier launch could reach, so this launch resolves it again.
    base = recorded and recorded.replace(alignment="auto")
    spec = ExecutionSpec.from_options({key: value for key, value in options.items() if key in OPTIONS}, base)
    may_change = parse_switch("allow_spec_change", options.get("allow_spec_change", "false"))

    settings: dict[str, Any] = {}
    model = skeleton(launch.model_config, launch.trust_remote_code)
    size = sampler_bytes(model, spec)
    asked = spec
    spec, alignment = align(asked, launch.model_config, launch.features, vendors=launch.learner == "megatron")
    if spec.kv_cache != asked.kv_cache:
        _check_cache(launch, options)
    settings["one_gpu"], placement = place_sampler(launch, size, spec.kv_cache)
    if not settings["one_gpu"]:
        check_heads(launch.model_config, launch.sampler_ranks)
    modules = find_experts(model, spec)
    if spec.alignment == "quantizer":
        settings["widths"] = sorted({tuple(module.down_proj.shape[1:]) for _, module in modules.values()})
        check_job(spec, settings["widths"], launch.environment)
    origin = _check_origin(launch, recorded, spec, may_change)

    layers = [spec.for_layer(index, layer_count(launch.model_config)) for index in modules]
    log.say(
        f"spec {spec.fingerprint}: {sum(layer.quantized for layer in layers)} of {len(layers)} expert layers "
        f"in NVFP4, {size / 2**20:,.1f} MiB of weights in the sampler"
    )
    for line in filter(None, (spec.describe(), origin, *alignment, placement)):
        log.say(line)
    return spec, settings


def _check_cache(launch: Launch, options: Mapping[str, str]) -> None:
    """Raises if an engine's setting selected the 8-bit cache although the user explicitly asked for a BF16 one."""
    written = read_yaml(Path(options["spec"]).expanduser().read_bytes()) if "spec" in options else {}
    if "kv_cache" in options or "kv_cache" in written:
        setting = launch.having("8bit_cache")[0].setting
        raise SettingError(f"{setting} selects kv_cache=int8, which contradicts kv_cache=bf16: remove one of them")


def _check_origin(launch: Launch, recorded: ExecutionSpec | None, spec: ExecutionSpec, may_change: bool) -> str | None:
    """Compares the spec with the one that the starting weights record, and returns a line that reports the result."""
    if launch.resumed_config is not None:
        conflict, folder = resume_conflict(launch.resumed_config, spec), launch.resumed_config.parent
        if conflict and not may_change:
            raise SettingError(
                f"cannot resume from {folder}: {conflict}. Use its spec, or pass --nvfp4 allow_spec_change=true"
            )
        return conflict and f"resuming from {folder} although {conflict}, as allow_spec_change=true"
    if recorded is None:
        return None
    if differences := recorded.differences(spec):
        return f"this changes the spec that the starting model records: it has {differences} now"
    return "this is the spec that the starting model records"
