"""Checks that a host has the places where an adapter attaches."""

import pkgutil
from collections.abc import Iterable
from importlib.metadata import version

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


def require_seams(host: str, supported: str, seams: Iterable[str]) -> None:
    if missing := missing_seams(seams):
        raise SettingError(f"{host} {version(host)} lacks {'; '.join(missing)}: install {host}=={supported}")
