"""Makes sure that the learner and the sampler run the same model config.

In verl, `model.hf_config_path` and `model.override_config` reach only the FSDP learner, and the engine's own overrides
reach only the sampler. The sampler and Megatron-Bridge start from the `config.json` in `model.path`.
"""

import copy
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils.fs import copy_to_local

from ... import record
from ...errors import SettingError
from ...models.layout import check_unquantized
from ...models.loading import path_mistake
from ...models.remote_code import tokenizer_needs_remote_code
from ...plugins.launch import Feature
from .keys import ACTOR, MODEL, REF, ROLLOUT, engine_key, override_key, plain

# Entries that change no log-probability, so the two sides may differ in them.
_HARMLESS = (
    *("attn_implementation", "output_router_logits", "router_aux_loss_coef", "use_cache"),
    *("_name_or_path", "transformers_version", "id2label", "label2id"),
)
# Entries of the learner's config for which the sampler keeps its own, or gets the plugins'.
_NOT_PASSED = (*_HARMLESS, "architectures", "dtype", "torch_dtype", record.KEY)
_IN_A_FILE = f"write it into a copy of config.json and name that folder in {MODEL}.hf_config_path"


@dataclasses.dataclass(frozen=True)
class Model:
    """The learner's model config, and the overrides that give the sampler the same one."""

    config: Any
    """The transformers config that the learner runs."""
    sampler_key: str
    """The key of the engine's overrides in verl's config."""
    sampler_overrides: dict[str, Any]
    """The value for that key with which the sampler runs the learner's model."""
    features: list[Feature]
    """The user's own overrides that still give the sampler or the reference another model."""


def read_model(config: Any) -> Model:
    """Reads the model's config as the learner will. Raises `SettingError` if it or an override is unusable."""
    stored = _load(config, "path")
    check_unquantized(stored)
    _check_tokenizer(config)
    megatron, sglang = plain(config, f"{ACTOR}.strategy") == "megatron", plain(config, f"{ROLLOUT}.name") == "sglang"
    learner = stored if megatron else _fsdp_config(config, stored)
    shared = _changes(stored, learner)
    for name in shared:
        if sglang and isinstance(getattr(learner, name), PreTrainedConfig):
            raise SettingError(f"SGLang cannot take the learner's changes to {name}: make them in {MODEL}.path")

    key = f"{engine_key(config)}.{'json_model_override_args' if sglang else 'hf_overrides'}"
    # An override that agrees with the learner is replaced by the learner's whole entry. Otherwise an engine would
    # replace a nested entry with it, and lose what it leaves out, such as rope_theta.
    own = {name: value for name, value in _read_overrides(config, key).items() if not _agrees(learner, name, value)}
    return Model(learner, key, shared | own, [*_one_sided(own, key, megatron), *_other_reference(config, stored)])


def _other_reference(config: Any, stored: Any) -> Iterator[Feature]:
    """Yields the changes that reach only one of the actor and the reference model, as only one runs on FSDP."""
    actor, reference = (plain(config, f"{role}.strategy") == "megatron" for role in (ACTOR, REF))
    if actor != reference and need_reference_policy(config):
        for name, value in _changes(stored, _fsdp_config(config, stored)).items():
            setting = f"{name}={value}, which only FSDP reads from {MODEL}"
            yield Feature("other_reference", setting, "set it in the model's config.json")


def _load(config: Any, name: str) -> Any:
    path, trusted = plain(config, f"{MODEL}.{name}"), plain(config, f"{MODEL}.trust_remote_code")
    try:
        return AutoConfig.from_pretrained(copy_to_local(path), trust_remote_code=trusted)
    except (OSError, ValueError, StrictDataclassError) as error:
        cause = path_mistake(path, error) or _one_line(error)
        raise SettingError(f"the driver cannot read the config of {MODEL}.{name}={path}: {cause}") from None


def _check_tokenizer(config: Any) -> None:
    if plain(config, trust := f"{MODEL}.trust_remote_code"):
        return
    path = plain(config, f"{MODEL}.tokenizer_path") or plain(config, f"{MODEL}.path")
    try:
        needed = tokenizer_needs_remote_code(copy_to_local(path))
    except (OSError, ValueError) as error:
        raise SettingError(f"the driver cannot read the tokenizer in {path}: {_one_line(error)}") from None
    if needed:
        raise SettingError(f"without its remote code, the tokenizer in {path} gives wrong token ids: set {trust}=True")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _fsdp_config(config: Any, stored: Any) -> Any:
    learner = _load(config, "hf_config_path") if plain(config, f"{MODEL}.hf_config_path") else copy.deepcopy(stored)
    if learner.model_type != stored.model_type:
        raise SettingError(
            f"{MODEL}.hf_config_path is a {learner.model_type} model, and the sampler would run the "
            f"{stored.model_type} model in {MODEL}.path: remove it"
        )
    # The recorded spec describes the weights, whichever config they run with.
    if saved := getattr(stored, record.KEY, None):
        setattr(learner, record.KEY, saved)
    _apply(learner, plain(config, override_key(config)) or {}, override_key(config))
    return learner


def _apply(target: Any, overrides: Mapping[str, Any], prefix: str) -> None:
    """Applies overrides as verl's `update_model_config` does, and refuses those that would fail or have no effect."""
    for name, value in overrides.items():
        setting, current = f"{prefix}.{name}", getattr(target, name, None)
        if isinstance(value, dict) and isinstance(current, PreTrainedConfig):
            _apply(current, value, setting)
        elif name == record.KEY:
            raise SettingError(f"{setting}={value} would replace the model's record: choose the spec with --nvfp4")
        elif isinstance(value, dict) or isinstance(current, dict):
            raise SettingError(f"{setting}={value}: verl cannot override a nested entry; {_IN_A_FILE}")
        elif name == "rope_theta" and hasattr(target, "rope_parameters") and not _agrees(target, name, value):
            raise SettingError(f"{setting}={value}: transformers reads it from rope_parameters alone; {_IN_A_FILE}")
        else:
            try:
                setattr(target, name, value)
            except StrictDataclassError as error:
                raise SettingError(f"{setting}={value}: {_one_line(error)}") from None


def _changes(stored: Any, learner: Any) -> dict[str, Any]:
    """Returns the overrides that turn the stored config into the learner's. A changed dictionary is given whole."""
    changes, before = {}, stored.to_dict()
    for name, value in learner.to_dict().items():
        if name in _NOT_PASSED or (name in before and before[name] == value):
            continue
        if not isinstance(part := getattr(stored, name, None), PreTrainedConfig):
            changes[name] = value
        elif nested := _changes(part, getattr(learner, name)):
            changes[name] = nested
    return changes


def _read_overrides(config: Any, key: str) -> dict[str, Any]:
    given = plain(config, key) or {}
    try:
        overrides = json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise SettingError(f"{key}={given} is not JSON: {error}") from None
    if not isinstance(overrides, dict):
        raise SettingError(f"{key}={given} is not a mapping of config entries to values")
    return overrides


def _agrees(target: Any, name: str, value: Any) -> bool:
    """Returns whether a config, or a dictionary in it, already has the value that an override sets."""
    if isinstance(target, dict):
        current = target.get(name, target.get("rope_type") if name == "type" else None)
    elif name == "rope_theta" and isinstance(getattr(target, "rope_parameters", None), dict):
        current = target.rope_parameters.get(name)
    else:
        current = getattr(target, name, None)
    if isinstance(value, dict) and isinstance(current, (dict, PreTrainedConfig)):
        return all(_agrees(current, *entry) for entry in value.items())
    return bool(current == value)


def _one_sided(overrides: Mapping[str, Any], key: str, megatron: bool) -> Iterator[Feature]:
    for name, value in overrides.items():
        setting = f"{key}.{name}={value}"
        if name == record.KEY:
            yield Feature("other_model", setting, "remove it, and choose the spec with --nvfp4")
        elif name in _HARMLESS:
            continue
        elif megatron:
            # override_transformer_config may make the same change under Megatron's name for it.
            yield Feature("modified_distribution", setting, "set it in the model's config.json")
        elif isinstance(value, dict) or name.startswith("rope_"):
            yield Feature("other_model", setting, f"{_IN_A_FILE}, which reaches both sides")
        else:
            yield Feature("other_model", setting, f"move it to {MODEL}.override_config, which reaches both sides")
