"""Decides at start-up which policy a launch trains: its spec, its alignment, and whether the sampler can hold it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import record
from ..errors import SettingError
from ..models.alignment import resolve_alignment
from ..models.layout import check_unquantized, find_experts, layer_count, sampler_bytes, skeleton
from ..spec import OPTIONS, ExecutionSpec, parse_switch
from ..vendors.settings import check_job
from .launch import Launch


def say(line: str) -> None:
    print(f"nvfp4: {line}", flush=True)


def choose_policy(launch: Launch, options: Mapping[str, str]) -> tuple[ExecutionSpec, dict[str, Any]]:
    """Announces the resolved spec. Returns it, with the settings that follow from the model."""
    spec = ExecutionSpec.from_options({key: value for key, value in options.items() if key in OPTIONS})
    may_change = parse_switch("allow_spec_change", options.get("allow_spec_change", "false"))
    settings: dict[str, Any] = {}
    check_unquantized(launch.model_config)
    model = skeleton(launch.model_config, launch.trust_remote_code)
    size = sampler_bytes(model, spec)
    memory = launch.sampler_memory or size
    if size > memory * launch.sampler_ranks:
        raise SettingError(
            f"the packed model takes {size / 2**30:.1f} GiB and the sampler may use {memory / 2**30:.1f} GiB "
            f"of one card: raise its share of the memory, or its tensor parallel size of {launch.sampler_ranks}"
        )
    settings["one_card"] = not launch.sampler_ranks_chosen and size <= memory
    obstacles = map(str, launch.having("blocks_strict"))
    spec, alignment = resolve_alignment(spec, launch.model_config, obstacles, vendors=launch.learner == "megatron")
    modules = find_experts(model, spec)
    if spec.alignment == "quantizer":
        settings["widths"] = sorted({tuple(module.down_proj.shape[1:]) for _, module in modules.values()})
        check_job(spec, settings["widths"], launch.environment)
    if launch.resumed_config is not None and not may_change:
        _check_resume(launch.resumed_config, spec)

    layers = [spec.for_layer(index, layer_count(launch.model_config)) for index in modules]
    say(
        f"spec {spec.fingerprint}: {sum(layer.quantized for layer in layers)} of {len(layers)} expert layers "
        f"in NVFP4, {size / 2**20:,.1f} MiB of weights in the sampler"
    )
    say(alignment)
    return spec, settings


def _check_resume(path: Path, spec: ExecutionSpec) -> None:
    try:
        saved = json.loads(path.read_bytes()).get(record.KEY)
    except (OSError, ValueError) as error:
        problem = f"its record cannot be read ({error})"
    else:
        differences = "" if saved is None else record.read_record(saved).differences(spec)
        if saved is not None and not differences:
            return
        problem = f"it has {differences} now" if differences else "it was trained without the plugin"
    raise SettingError(
        f"cannot resume from {path.parent}: {problem}. Use its spec, or pass --nvfp4 allow_spec_change=true"
    )
