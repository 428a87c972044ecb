"""Checks and wraps patch points: the attributes of a framework or engine that an adapter relies on."""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any

from .errors import SettingError


def missing_seams(seams: Iterable[str]) -> list[str]:
    """Returns the patch points that do not resolve, each with its error. They are written `module:name.name`."""
    missing = []
    for seam in seams:
        try:
            pkgutil.resolve_name(seam)
        except (ImportError, AttributeError) as error:
            missing.append(f"{seam} ({error})")
    return missing


def require_seams(host: str, releases: Sequence[str], seams: Iterable[str]) -> None:
    """Raises SettingError, naming the supported `releases`, if the package `host` lacks one of the patch points."""
    if missing := missing_seams(seams):
        raise SettingError(f"{host} {version(host)} lacks {'; '.join(missing)}: install {host} {' or '.join(releases)}")


def wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Returns a decorator that replaces `owner.name`. The wrapper is called with the original, then its arguments."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        replacement = functools.wraps(original)(
            lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)
        )
        setattr(owner, name, replacement)

    return install
