"""Turns chat messages into a prompt's text, with the model's own chat template."""

from collections.abc import Mapping
from typing import Any

from ..errors import SettingError

_ROLES = ("system", "developer", "user", "assistant", "tool")


def render_chat(messages: list[Any], tokenizer: Any, fields: Mapping[str, Any]) -> str:
    """Renders messages as a prompt. `fields` are further arguments of the template, such as `tools`.

    Raises SettingError if a message is malformed, or if the template rejects or drops it.
    """
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise SettingError("each chat message needs a text `role`; an array of prompts belongs in a .json file")
        if message["role"] != "assistant" and message.get("content") is None:
            raise SettingError(f"a message of the role {message['role']!r} has no `content`")
    if not tokenizer.chat_template:
        raise SettingError("the tokenizer has no chat template: give plain text")
    # A conversation that ends with its answer, as in fine-tuning data, is sampled from before that answer.
    asked = messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages
    # Parquet gives every message the keys of all others, with null values.
    asked = [{key: value for key, value in each.items() if value is not None or key == "content"} for each in asked]
    text = _render(asked, tokenizer, fields)
    _check_nothing_is_dropped(asked, tokenizer, fields)
    return text


def _render(messages: list[dict[str, Any]], tokenizer: Any, fields: Mapping[str, Any]) -> str:
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **fields)
    except Exception as error:  # a template is a program, and may raise anything
        raise SettingError(f"the chat template rejects these messages: {error}") from None


def _check_nothing_is_dropped(messages: list[dict[str, Any]], tokenizer: Any, fields: Mapping[str, Any]) -> None:
    """Renders markers in place of unknown roles' and multi-part content, which many templates silently skip."""
    marked, problems = list(messages), {}
    for index, message in enumerate(messages):
        marker, role, content = f"<message {index}>", message["role"], message.get("content")
        if isinstance(content, list) and any(isinstance(part, dict) and part.get("text") for part in content):
            marked[index] = {**message, "content": [{"type": "text", "text": marker}]}
            problems[marker] = f"message {index + 1}, whose content is a list of parts: write it as one text"
        elif isinstance(content, str) and role not in _ROLES:
            marked[index] = {**message, "content": marker}
            problems[marker] = f"the role {role!r}: rename it to one of {', '.join(_ROLES)}"
    text = _render(marked, tokenizer, fields) if problems else ""
    for marker, problem in problems.items():
        if marker not in text:
            raise SettingError(f"the chat template drops {problem}")
