"""Runs the plugins' driver hooks on verl's final config, and changes that config as they ask."""

import json
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from ... import log
from ...errors import SettingError
from ...patch_points import missing_patch_points, require_patch_points
from ...plugins.manager import Plugins, Requests, set_up_process
from ..megatron import patch_points as megatron_patch_points
from . import patch_points
from .features import megatron_roles
from .job import Job
from .keys import ACTOR, ENVIRONMENT, MODEL, REF, ROLLOUT, SAMPLER_TP, engine_key, plain
from .launch import read_launch
from .model import Model, read_model
from .scoring import plan_job

# Only these engines and the V1 trainers call the hooks.
_REQUIRED = {
    f"{ACTOR}.strategy": ("fsdp2", "fsdp", "megatron"),
    f"{REF}.strategy": ("fsdp2", "fsdp", "megatron"),
    "trainer.use_v1": (True,),
    "trainer.v1.trainer_mode": ("sync", "colocate_async", "separate_async"),
}
# These engine arguments have keys of their own in verl's config.
_OWN_KEYS = {"tensor_parallel_size": SAMPLER_TP, "enforce_eager": f"{ROLLOUT}.enforce_eager"}


def configure(config: Any, requests: Requests, overrides: Sequence[str]) -> None:
    """Configures the plugins and changes `config` in place. Raises `SettingError` to refuse the launch.

    `overrides` are Hydra's arguments, which show what the user chose.
    """
    plugins = Plugins.requested(requests)
    _refuse_stray_options(plugins, overrides)
    for key, supported in _REQUIRED.items():
        if plain(config, key) not in supported:
            raise SettingError(f"{key}={plain(config, key)} does not support --plugin: set it to {supported[0]}")
    set_up_process(plugins.setup)
    model = read_model(config)
    launch = read_launch(config, model, overrides)
    plugins.configure(launch, requests)
    require_patch_points("verl", patch_points.RELEASES, patch_points.DRIVER + patch_points.LEARNER)
    if megatron_roles(config):
        _require_megatron(plugins)

    job, changes = plan_job(config, launch, plugins, overrides)
    changes = _sampler_changes(config, model, plugins) | changes
    for key, value in changes.items():
        if plain(config, key) != value:
            shown = "{...}" if str(value).startswith("{") else value
            log.say(f"set {key}={shown} (was {plain(config, key)})")
            OmegaConf.update(config, key, value, merge=False, force_add=True)
    _reach_workers(config, job)


def _refuse_stray_options(plugins: Plugins, overrides: Sequence[str]) -> None:
    """Refuses a plugin's option that was given to Hydra, which suggests `+KEY=VALUE` and then has no use for it."""
    for override in overrides:
        for name in plugins.settings:
            option = override.lstrip("+").removeprefix(f"{name}.")
            if override.startswith("+") and option.partition("=")[0] in plugins.option_keys(name):
                raise SettingError(f"{override} would not reach the plugin: write --{name} {option}")


def _require_megatron(plugins: Plugins) -> None:
    changing = plugins.implement("prepare_learner") | plugins.implement("scorer")
    if unfit := sorted(changing - plugins.implement("replace_experts")):
        raise SettingError(f"--plugin {unfit[0]} changes transformers models only: drop it, or use strategy=fsdp2")
    releases = " or ".join(megatron_patch_points.RELEASES)
    if missing := missing_patch_points(megatron_patch_points.CORE + patch_points.MEGATRON):
        raise SettingError(f"verl's Megatron engine lacks {missing[0]}: install megatron-core {releases}")


def _sampler_changes(config: Any, model: Model, plugins: Plugins) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    engine, sglang = engine_key(config), plain(config, f"{ROLLOUT}.name") == "sglang"
    for name, value in plugins.merged("sampler_arguments", engine="sglang" if sglang else "vllm").items():
        key = _OWN_KEYS.get(name, f"{engine}.{name}")
        if name == "hf_overrides":
            key, value = model.sampler_key, {**model.sampler_overrides, **value}
            if model.sampler_overrides:
                log.say(f"the sampler's config gets {model.sampler_overrides}")
            value = json.dumps(value) if sglang else value
        changes[key] = value
    if plugins.implement("receive_weights") and not sglang:
        key = f"{engine}.worker_extension_cls"
        if plain(config, key):
            raise SettingError(f"{key}={plain(config, key)} takes the place of the plugin's weight sync: remove it")
        changes[key] = f"{__package__}.extension.WorkerExtension"
    _check_spelling(config, changes)
    return changes


def _check_spelling(config: Any, changes: dict[str, Any]) -> None:
    """Refuses spellings such as `hf-overrides` and `hf_overrides.KEY`, which vLLM would let replace our value."""
    engine = engine_key(config)
    for name in plain(config, engine) or {}:
        usual = name.partition(".")[0].replace("-", "_")
        if name != usual and f"{engine}.{usual}" in changes:
            raise SettingError(f"{engine}.{name} would replace the plugin's {usual}: write it as {engine}.{usual}")


def _reach_workers(config: Any, job: Job) -> None:
    libraries = plain(config, f"{MODEL}.external_lib") or []
    libraries = [libraries] if isinstance(libraries, str) else libraries
    engines = ["engine", "megatron"] if megatron_roles(config) else ["engine"]
    libraries += [f"{__package__}.{name}" for name in engines]
    OmegaConf.update(config, f"{MODEL}.external_lib", libraries, merge=False)
    for name, value in job.environment().items():
        OmegaConf.update(config, f"{ENVIRONMENT}.{name}", value.replace("${", r"\${"), force_add=True)
