"""The model runner of a scheduler's process, which SGLang does not pass to the model that it builds."""

from typing import Any

_runner: Any = None


def set_runner(runner: Any) -> None:
    global _runner
    _runner = runner


def get_runner() -> Any:
    return _runner
