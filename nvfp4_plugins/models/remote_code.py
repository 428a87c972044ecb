"""Loads DeepSeek-V3's family with transformers' own classes, although its published configs name remote code.

OpenRLHF always trusts remote code, and verl has one `trust_remote_code` for tokenizer and model. The remote model does
not use transformers' experts interface, so it cannot be converted. Moonshot's tokenizers do need their code.
"""

import functools
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import cached_file

FAMILY = "deepseek_v3"
MODEL_TYPES = (FAMILY, "kimi_k2")
"""The model types that load as DeepSeek-V3. transformers itself reads Kimi-K2.5's text model that way."""
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
"""The remote code has these as options, and transformers computes only these values."""


def ignored_options(entries: dict[str, Any]) -> list[str]:
    """The entries of a config that the remote code would follow, and transformers does not."""
    if entries.get("model_type") not in MODEL_TYPES:
        return []
    return [f"{key}={entries[key]}" for key, value in _FIXED.items() if entries.get(key, value) != value]


def drop_remote_code(entries: dict[str, Any]) -> None:
    """Changes the entries of a config.json of this family so that transformers takes its own classes."""
    if entries.get("model_type") in MODEL_TYPES and not ignored_options(entries):
        entries["model_type"] = FAMILY
        entries.pop("auto_map", None)


def tokenizer_needs_remote_code(path: str) -> bool:
    """Whether the tokenizer of a folder or hub name is a tiktoken vocabulary that needs its own code to split text.

    Without that code transformers still builds a tokenizer, which splits differently and renumbers special tokens.
    """
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    def has(name: str) -> bool:
        return cached_file(path, name, _raise_exceptions_for_missing_entries=False) is not None

    return "auto_map" in get_tokenizer_config(path) and has("tiktoken.model") and not has("tokenizer.json")


@functools.cache
def prefer_transformers() -> None:
    """Patches transformers in this process to apply `drop_remote_code` to configs, and to run trusted tokenizer
    code.
    """
    from transformers.models.auto import tokenization_auto

    # For the families in this set, transformers 5.9 ignores `trust_remote_code`.
    getattr(tokenization_auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", set()).discard(FAMILY)
    read = PreTrainedConfig.get_config_dict.__func__

    @functools.wraps(read)
    def get_config_dict(cls: type, *arguments: Any, **keywords: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        entries, rest = read(cls, *arguments, **keywords)
        drop_remote_code(entries)
        return entries, rest

    PreTrainedConfig.get_config_dict = classmethod(get_config_dict)
