"""Checks and wraps patch points: the attributes of a framework or engine that an adapter relies on."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from inspect import Parameter
from typing import Any

from .errors import SettingError

_WRAPPERS = "nvfp4_wrappers"
"""The attribute of a wrapped function that lists its wrappers."""


def missing_patch_points(points: Iterable[str]) -> list[str]:
    """Returns the patch points that do not resolve, each with its error. They are written `module:name.name`."""
    missing = []
    for point in points:
        try:
            pkgutil.resolve_name(point)
        except (ImportError, AttributeError) as error:
            missing.append(f"{point} ({error})")
    return missing


def require_patch_points(package: str, releases: Sequence[str], points: Iterable[str]) -> None:
    """Raises SettingError, naming the supported `releases`, if `package` lacks one of the patch points."""
    if missing := missing_patch_points(points):
        remedy = f"install {package} {' or '.join(releases)}"
        raise SettingError(f"{package} {version(package)} lacks {'; '.join(missing)}: {remedy}")


def wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Returns a decorator that replaces `owner.name`. The wrapper is called with the original, then its arguments.

    Different wrappers may share a patch point. The decorator raises RuntimeError if this wrapper is there already, and
    SettingError if the original's signature does not fit it.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        original, source = getattr(owner, name), _source(wrapper)
        point = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        # Only the owner's own attribute counts, as a subclass or an instance is another patch point.
        applied = getattr(getattr(owner, "__dict__", {}).get(name), _WRAPPERS, ())
        if source in applied:
            raise RuntimeError(f"{point} is wrapped twice by the function at {source}, which would then run twice")
        if problem := signature_mismatch(original, wrapper):
            raise SettingError(f"{point} {problem}: install a supported release, which `nvfp4 doctor` names")
        replacement = functools.wraps(original)(
            lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)
        )
        setattr(replacement, _WRAPPERS, (*applied, source))
        setattr(owner, name, replacement)

    return install


def _source(wrapper: Any) -> str:
    """Returns where a wrapper is defined, which is the same for all closures and partials of one function."""
    while isinstance(wrapper, functools.partial):
        wrapper = wrapper.func
    return f"{wrapper.__code__.co_filename}:{wrapper.__code__.co_firstlineno}"


def signature_mismatch(original: Callable[..., Any], wrapper: Callable[..., Any]) -> str | None:
    """Returns why `wrapper` cannot take the calls that `original` gets, or None if it can.

    The two may name an argument differently, and a release may add optional arguments. It may not add or drop a
    required one, or move one that the wrapper names.
    """
    try:
        theirs = list(inspect.signature(original).parameters.values())
    except ValueError:  # a built-in function may have no signature
        return None
    ours = list(inspect.signature(functools.partial(wrapper, original)).parameters.values())
    their_order, our_order = _positional(theirs), _positional(ours)
    for position, name in enumerate(our_order):
        # A wrapper calls `self` what it likes, which may be the name of another of the original's arguments.
        is_self = position == 0 and their_order[:1] == ["self"]
        if not is_self and name in their_order and their_order.index(name) != position:
            return f"takes `{name}` as argument {their_order.index(name) + 1}, and not as argument {position + 1}"
    if unmatched := _first_unmatched(theirs, ours):
        return f"has a required argument `{unmatched}` that is new to this package"
    if unmatched := _first_unmatched(ours, theirs):
        return f"has no argument `{unmatched}`"
    return None


def _positional(parameters: Sequence[Parameter]) -> list[str]:
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]


def _first_unmatched(needed: Sequence[Parameter], offered: Sequence[Parameter]) -> str | None:
    """Returns the first required parameter of `needed` that `offered` takes neither by position nor by name."""
    kinds, names = {one.kind for one in offered}, {one.name for one in offered}
    by_position = _positional(needed)[: None if Parameter.VAR_POSITIONAL in kinds else len(_positional(offered))]
    for one in needed:
        required = one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        if required and one.name not in (*by_position, *names) and Parameter.VAR_KEYWORD not in kinds:
            return one.name
    return None
