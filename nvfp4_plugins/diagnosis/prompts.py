"""Prompts as token ids: from a file, built in, or random."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import SettingError

MAX_LINE = 1 << 20
"""Characters."""
MAX_PROMPT = 32768
"""Tokens."""
_KEYS = ("prompt_token_ids", "prompt", "messages", "text")
_ROLES = ("system", "developer", "user", "assistant", "tool")

_TASKS = (
    "Explain {} to a student, step by step.",
    "Write a short problem about {} and solve it.",
    "What do people often get wrong about {}?",
    "Write a Python function that has to do with {}.",
)
_TOPICS = (
    "prime numbers",
    "compound interest",
    "binary search",
    "the area of a circle",
    "conditional probability",
    "linear equations",
    "the speed of sound",
    "leap years",
)
BUILT_IN = [task.format(topic) for task in _TASKS for topic in _TOPICS]


def load_prompts(path: Path | None, tokenizer: Any, vocabulary: int, count: int, seed: int) -> list[list[int]]:
    """At most `count` prompts. A file is read no further than that."""
    if path is None and tokenizer is None:
        chance = random.Random(seed)
        return [chance.choices(range(vocabulary), k=chance.randint(8, 40)) for _ in range(count)]
    if path is None:
        texts = BUILT_IN[:count]
        chats = [[{"role": "user", "content": text}] for text in texts]
        return [_encode(prompt, tokenizer, vocabulary) for prompt in (chats if tokenizer.chat_template else texts)]

    prompts = []
    try:
        for where, prompt in itertools.islice(read_prompts(path), count):
            try:
                prompts.append(_encode(prompt, tokenizer, vocabulary))
            except SettingError as error:
                raise SettingError(f"{where}: {error}") from None
    except UnicodeDecodeError:
        raise SettingError(f"prompts file {path}: not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise SettingError(f"prompts file {path}: {error}") from None
    if not prompts:
        raise SettingError(f"prompts file {path}: no prompts in it")
    return prompts


def read_prompts(path: Path) -> Iterator[tuple[str, Any]]:
    """(where in the file, a text or chat messages or token ids)"""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet(path)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        for where, line in _lines(path):
            try:
                yield where, _field(json.loads(line, object_pairs_hook=_unique))
            except (json.JSONDecodeError, RecursionError) as error:
                raise SettingError(
                    f"{where} is not one whole JSON value ({error}): write one prompt per line"
                ) from None
            except SettingError as error:
                raise SettingError(f"{where}: {error}") from None
    elif suffix in (".txt", ""):
        yield from _lines(path)
    else:
        raise SettingError(f"{suffix} is not one of .parquet, .jsonl and .txt")


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise SettingError(f"line {number} is longer than {MAX_LINE:,} characters")
            if "\0" in line:
                raise SettingError(f"line {number} holds NUL characters; save the file as UTF-8")
            # Joining two files leaves the second one's byte order mark at the start of a line.
            if text := line.lstrip("\ufeff").strip():
                yield f"line {number}", text


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        key = _field({name: name for name in file.schema_arrow.names})
        rows = (row for batch in file.iter_batches(256, columns=[key]) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row[key]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise SettingError("a key is given twice")
    return record


def _field(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    for key in _KEYS:
        if record.get(key) is not None:
            return record[key]
    raise SettingError(f"no value in a field named {' or '.join(_KEYS)}; it has {', '.join(record) or 'none'}")


def _encode(prompt: Any, tokenizer: Any, vocabulary: int) -> list[int]:
    if not isinstance(prompt, str | list) or not prompt:
        raise SettingError(f"{str(prompt)[:40]!r} is not a text, a list of chat messages or a list of token ids")
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        ids = prompt
    elif tokenizer is None:
        raise SettingError("the model has no tokenizer: give prompt_token_ids")
    elif isinstance(prompt, str):
        ids = tokenizer(prompt)["input_ids"]
    else:
        ids = _encode_chat(prompt, tokenizer)
    if not 0 < len(ids) <= MAX_PROMPT:
        raise SettingError(f"the prompt has {len(ids):,} tokens; give 1 to {MAX_PROMPT:,}")
    if not all(0 <= token < vocabulary for token in ids):
        raise SettingError(f"a token id lies outside the model's vocabulary of {vocabulary:,}")
    return ids


def _encode_chat(messages: list[Any], tokenizer: Any) -> list[int]:
    import jinja2

    for message in messages:
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise SettingError("each chat message needs a text `role` and a text `content`")
        # Many chat templates drop a message whose role they do not know.
        if message["role"] not in _ROLES:
            raise SettingError(f"the role {message['role']!r} is not one of {', '.join(_ROLES)}: rename it")
    if not tokenizer.chat_template:
        raise SettingError("the tokenizer has no chat template: give plain text")
    # A conversation that ends with its answer, as in fine-tuning data, is sampled from before that answer.
    asked = messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages
    try:
        return tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=True)["input_ids"]
    except jinja2.TemplateError as error:
        raise SettingError(f"the chat template rejects these messages: {error}") from None
