"""Finds the sampling settings of a request that the learner does not reproduce. An agent loop can pass any."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..truncation import Truncation

# The neutral values of each setting, under vLLM's names and SGLang's. None is always neutral.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "repetition_penalty": (1,),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_tokens", "min_new_tokens"), (0,)),
    **dict.fromkeys(("logit_bias", "allowed_token_ids", "bad_words"), ({}, [])),
    **dict.fromkeys(("structured_outputs", "json_schema", "regex", "ebnf", "structural_tag"), ()),
}
NAMES = (*_NEUTRAL, "temperature", *Truncation._fields)


def foreign_settings(request: Mapping[str, Any], temperature: float, truncation: Truncation) -> list[str]:
    """Returns the settings, as `name=value`, by which a request's distribution differs from the launch's."""
    found = [name for name, values in _NEUTRAL.items() if request.get(name) not in (None, *values)]
    settings = [f"{name}={request[name]!s:.40}" for name in found]
    defaults = {"temperature": 1.0, **Truncation._field_defaults}
    for name, expected in {"temperature": temperature, **truncation._asdict()}.items():
        value = defaults[name] if request.get(name) is None else request[name]
        if max(value, 0) != expected:
            settings.append(f"{name}={value}")
    return settings


def foreign_cause(settings: Iterable[str]) -> str:
    """Describes such settings for `Rollout.cause`. Returns an empty string if there are none."""
    named = ", ".join(sorted(set(settings)))
    return named and f"a request with {named}, which the learner does not reproduce: remove that from the agent loop"
