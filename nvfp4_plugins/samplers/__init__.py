"""The adapters for inference engines, one folder each, and the code that they share."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

CPU_SWITCH = "NVFP4_PLUGINS_CPU"
"""With this variable at 1, the entry points load the stand-ins that let an engine's GPU wheel run on the CPU."""


def engine_features(engine: str, arguments: Mapping[str, Any], environment: Mapping[str, str], prefix: str = "") -> Any:
    """Returns the `Feature`s that an engine's arguments switch on. `prefix` goes before their names in messages."""
    return import_module(f".{engine}.arguments", __name__).engine_features(arguments, environment, prefix)
