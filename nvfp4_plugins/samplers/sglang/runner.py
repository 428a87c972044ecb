"""Keeps the model runner of a scheduler's process, as SGLang does not pass it to the model that it builds."""

from typing import Any

_runner: Any = None


def set_runner(runner: Any) -> None:
    """Records this process's model runner, before it builds the model."""
    global _runner
    _runner = runner


def get_runner() -> Any:
    """Returns this process's model runner, or None before `set_runner`."""
    return _runner
