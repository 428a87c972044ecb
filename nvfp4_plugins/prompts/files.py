"""Prompts as token ids: from a file, built in, or random."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import SettingError
from .chats import render_chat

MAX_LINE = 1 << 20
"""The longest line that is read, in characters."""
MAX_DOCUMENT = 1 << 26
"""The most characters in a file that is a single JSON value, and so has to be read whole."""
MAX_PROMPT = 32768
"""The longest prompt, in tokens."""
_KEYS = ("prompt_token_ids", "prompt", "messages", "text")
_TEMPLATE_KEYS = ("tools", "documents")
"""The fields beside the messages that chat templates take."""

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
    """Returns at most `count` prompts as token ids. Raises SettingError, with the location, for a bad file.

    Without a file, the prompts are the built-in ones, or random ids if the model has no tokenizer.
    """
    if path is None and tokenizer is None:
        chance = random.Random(seed)
        return [chance.choices(range(vocabulary), k=chance.randint(8, 40)) for _ in range(count)]
    if path is None:
        texts = BUILT_IN[:count]
        chats = [[{"role": "user", "content": text}] for text in texts]
        return [_encode(row, tokenizer, vocabulary) for row in (chats if tokenizer.chat_template else texts)]

    prompts = []
    try:
        for where, row in itertools.islice(_rows(path), count):
            try:
                prompts.append(_encode(row, tokenizer, vocabulary))
            except SettingError as error:
                raise SettingError(f"{where}: {error}") from None
    except UnicodeDecodeError:
        raise SettingError(f"prompts file {path}: not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise SettingError(f"prompts file {path}: {error}") from None
    if not prompts:
        raise SettingError(f"prompts file {path}: no prompts in it")
    return prompts


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields (location in the file, a prompt or a record that holds one), with the reader for the file's suffix."""
    readers = {".parquet": _parquet, ".jsonl": _jsonl, ".ndjson": _jsonl, ".json": _json, ".txt": _lines, "": _lines}
    if (suffix := path.suffix.lower()) not in readers:
        raise SettingError(f"{suffix} is not one of .parquet, .jsonl, .json and .txt")
    return readers[suffix](path)


def _jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    for where, line in _lines(path):
        try:
            yield where, json.loads(line, object_pairs_hook=_unique)
        except (json.JSONDecodeError, RecursionError) as error:
            raise SettingError(
                f"{where} is not one whole JSON value ({error}): write one prompt per line, or an array in a .json file"
            ) from None
        except SettingError as error:
            raise SettingError(f"{where}: {error}") from None


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    """An array of prompts, one prompt, or JSON lines, which many tools also save as .json."""
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_DOCUMENT + 1)
    if "\0" in text:
        raise SettingError("it holds NUL characters; save the file as UTF-8")
    if not text.strip():
        return
    try:
        value, end = json.JSONDecoder(object_pairs_hook=_unique).raw_decode(text, len(text) - len(text.lstrip()))
    except (json.JSONDecodeError, RecursionError) as error:
        if len(text) > MAX_DOCUMENT:
            raise SettingError(f"longer than {MAX_DOCUMENT:,} characters: write one prompt per line") from None
        raise SettingError(f"not valid JSON: {error}") from None
    if text[end:].strip():
        yield from _jsonl(path)
    elif isinstance(value, list) and not any(type(item) is int or _is_message(item) for item in value[:1]):
        yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
    else:
        yield "its only prompt", value


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item and not item.keys() & set(_KEYS)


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
        names = file.schema_arrow.names
        columns = [_field(dict(zip(names, names))), *(name for name in _TEMPLATE_KEYS if name in names)]
        rows = (row for batch in file.iter_batches(256, columns=columns) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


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


def _encode(row: Any, tokenizer: Any, vocabulary: int) -> list[int]:
    prompt = _field(row)
    if not isinstance(prompt, str | list) or not prompt:
        raise SettingError(f"{str(prompt)[:40]!r} is not a text, a list of chat messages or a list of token ids")
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        ids = prompt
    elif tokenizer is None:
        raise SettingError("the model has no tokenizer: give prompt_token_ids")
    elif isinstance(prompt, str):
        ids = _tokenize(prompt, tokenizer, add_special_tokens=True)
    else:
        fields = {key: row[key] for key in _TEMPLATE_KEYS if row.get(key)} if isinstance(row, dict) else {}
        ids = _tokenize(render_chat(prompt, tokenizer, fields), tokenizer, add_special_tokens=False)
    if not 0 < len(ids) <= MAX_PROMPT:
        raise SettingError(f"the prompt has {len(ids):,} tokens; give 1 to {MAX_PROMPT:,}")
    if not all(0 <= token < vocabulary for token in ids):
        raise SettingError(f"a token id lies outside the model's vocabulary of {vocabulary:,}")
    return ids


def _tokenize(text: str, tokenizer: Any, *, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SettingError(f"it holds {text[error.start]!a}, half of a character such as an emoji: remove it") from None
    return tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"]
