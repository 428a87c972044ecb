"""The places where an adapter attaches to a host."""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any

from .errors import SettingError


def missing_seams(seams: Iterable[str]) -> list[str]:
    """Each seam is `module:attribute.attribute`."""
    missing = []
    for seam in seams:
        try:
            pkgutil.resolve_name(seam)
        except (ImportError, AttributeError) as error:
            missing.append(f"{seam} ({error})")
    return missing


def require_seams(host: str, releases: Sequence[str], seams: Iterable[str]) -> None:
    if missing := missing_seams(seams):
        raise SettingError(f"{host} {version(host)} lacks {'; '.join(missing)}: install {host} {' or '.join(releases)}")


def wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts a function in the place of a host's. It gets the host's function, and then that one's arguments."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        replacement = functools.wraps(original)(
            lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)
        )
        setattr(owner, name, replacement)

    return install
