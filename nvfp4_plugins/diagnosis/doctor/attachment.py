"""Checks that each trainer and engine will find the plugin, through our entry points and patches."""

import os
from collections.abc import Iterator
from importlib.metadata import entry_points

from ... import patching, record
from .result import Result

# Each row holds an entry point group, our name in it, and the environment variable that can filter us out.
_ENTRY_POINTS = (
    ("nvfp4_plugins", "nvfp4", None),
    ("verl.plugins", "nvfp4_plugins", "VERL_USE_EXTERNAL_PLUGINS"),
    ("vllm.general_plugins", record.METHOD, "VLLM_PLUGINS"),
    ("sglang.srt.plugins", record.METHOD, "SGLANG_PLUGINS"),
)


def patches() -> Iterator[Result]:
    """Reports whether each installed package is patched, and otherwise when it would need to be."""
    for package, case in patching.PACKAGES.items():
        if (state := patching.state(package)) == "applied":
            yield Result("ok", f"{package} patch", state)
        elif state != "not installed":
            remedy = " Then run `nvfp4 patch apply`" if state in ("not applied", "partly applied") else ""
            yield Result("note", f"{package} patch", f"{state}. You need it only {case}.{remedy}")


def plugin_entry_points() -> Iterator[Result]:
    """Checks that our entry points are installed, and that no environment variable hides them."""
    for group, name, variable in _ENTRY_POINTS:
        allowed, subject = os.environ.get(variable or ""), f"entry point {group}"
        package = group.partition(".")[0]
        everything = allowed is None or (package, allowed.strip().lower()) in (("verl", "auto"), ("sglang", ""))
        everything |= package in patching.PACKAGES and patching.is_applied(package)
        if name not in entry_points(group=group).names:
            yield Result("FAILED", subject, "missing: install nvfp4-plugins with pip, as PYTHONPATH alone has none")
        elif not everything and name not in map(str.strip, (allowed or "").split(",")):
            yield Result("FAILED", subject, f"hidden by {variable}={allowed}: add {name} to it, or unset it")
        else:
            yield Result("ok", subject, name)
