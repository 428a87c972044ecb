"""Applies the diffs in `patches/` to the installed OpenRLHF, SGLang and vLLM, and reverts them."""

import os
import re
import shutil
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from .errors import SettingError

FOLDER = Path(__file__).with_name("patches")
PACKAGES = {
    "openrlhf": "to pass `--plugin` to train_ppo_ray, in place of `nvfp4 run openrlhf`",
    "sglang": "if SGLANG_PLUGINS leaves our plugin out",
    "vllm": "to update weights through vLLM's own endpoints, or if VLLM_PLUGINS leaves our plugin out",
}
"""The packages that have patches, each with the case in which its patch is needed."""

State = Literal[
    "applied",
    "partly applied",
    "not applied",
    "not installed",
    "no patch for this release",
    "changed by something else",
]


class Hunk(NamedTuple):
    """One hunk of a unified diff. Each field is a pair: before the patch, and after it."""

    starts: tuple[int, int]
    """The first line, counted from 0."""
    lines: tuple[list[bytes], list[bytes]]


def installed_release(package: str) -> str | None:
    """Returns a package's version without a local part such as +cu129, or None if it is not installed."""
    try:
        return version(package).partition("+")[0]
    except PackageNotFoundError:
        return None


def releases(package: str) -> list[str]:
    """Lists the releases of a package for which there is a patch."""
    return sorted(path.stem.partition("-")[2] for path in FOLDER.glob(f"{package}-*.patch"))


def _read(package: str) -> dict[Path, list[Hunk]]:
    spec = find_spec(package)
    assert spec and spec.origin
    root = Path(spec.origin).parents[1]
    files: dict[Path, list[Hunk]] = {}
    patch = (FOLDER / f"{package}-{installed_release(package)}.patch").read_bytes()
    for name, body in re.findall(rb"(?ms)^\+\+\+ b/(\S+)\n(.*?)(?=^--- a/|\Z)", patch):
        hunks = files[root / name.decode()] = []
        for old, new, text in re.findall(rb"(?ms)^@@ -(\d+)\S* \+(\d+)\S* @@\n(.*?)(?=^@@ |\Z)", body):
            before, after = ([line[1:] for line in text.splitlines(True) if line[0] != mark] for mark in b"+-")
            hunks.append(Hunk((int(old) - 1, int(new) - 1), (before, after)))
    return files


def _rewritten(text: bytes, hunks: list[Hunk], *, backward: bool) -> bytes | None:
    """Applies or reverts the hunks. Returns None unless each one matches at exactly its own line."""
    lines = text.splitlines(True)
    for hunk in reversed(hunks):
        found = slice(hunk.starts[backward], hunk.starts[backward] + len(hunk.lines[backward]))
        if lines[found] != hunk.lines[backward]:
            return None
        lines[found] = hunk.lines[not backward]
    return b"".join(lines)


def _plan(package: str, *, backward: bool) -> dict[Path, bytes] | None:
    """Returns the new text of each file that must change, or None if a file is neither patched nor original."""
    plan = {}
    for path, hunks in _read(package).items():
        text = path.read_bytes() if path.exists() else b""
        patched = _rewritten(text, hunks, backward=True) is not None
        if (other := _rewritten(text, hunks, backward=patched)) is None:
            return None
        if patched == backward:
            plan[path] = other
    return plan


def state(package: str) -> State:
    """Tells whether the installed package is patched, by comparing its files with the patch."""
    if (release := installed_release(package)) is None:
        return "not installed"
    if release not in releases(package):
        return "no patch for this release"
    if (unpatched := _plan(package, backward=False)) is None:
        return "changed by something else"
    if not unpatched:
        return "applied"
    return "partly applied" if _plan(package, backward=True) else "not applied"


def is_applied(package: str) -> bool:
    """Whether the package is installed and has its whole patch."""
    return state(package) == "applied"


def change(packages: Iterable[str], *, revert: bool) -> list[str]:
    """Patches or reverts the packages, finishing any interrupted change, and returns the names of those changed.

    If one of them cannot be changed, raises SettingError and leaves all of them as they were.
    """
    plan: dict[Path, bytes] = {}
    changed = []
    for package in packages:
        found, release = state(package), installed_release(package)
        remedies = {
            "not installed": f"{package} is not installed in this environment",
            "no patch for this release": f"no patch fits {package} {release}: install {' or '.join(releases(package))}",
            "changed by something else": f"{package}'s files are not those of release {release}: reinstall it",
        }
        if found in remedies:
            raise SettingError(f"{remedies[found]}. Nothing was changed")
        if files := _plan(package, backward=revert):
            plan |= files
            changed.append(package)
    _replace_all(plan)
    return changed


def _replace_all(plan: dict[Path, bytes]) -> None:
    """Replaces all files or none. None is written in place, since installers hard-link files across environments."""
    originals, done = {path: path.read_bytes() for path in plan}, []
    try:
        for path, text in plan.items():
            _replace(path, text)
            done.append(path)
    except BaseException as error:
        for path in done:
            _replace(path, originals[path])
        if isinstance(error, OSError):
            raise SettingError(f"cannot patch: {error}. Nothing was changed") from None
        raise


def _replace(path: Path, text: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(text)
        shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
