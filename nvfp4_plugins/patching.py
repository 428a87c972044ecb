"""Applies the files of `patches/` to the installed hosts, and takes them back."""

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
HOSTS = {
    "openrlhf": "`--plugin` in train_ppo_ray (`nvfp4 run openrlhf` works without it)",
    "sglang": "our method when SGLANG_PLUGINS leaves it out",
    "vllm": "our method when VLLM_PLUGINS leaves it out, and checked weight updates through vLLM's own endpoints",
}
"""With what each one lacks while it is unpatched."""

State = Literal[
    "applied",
    "partly applied",
    "not applied",
    "not installed",
    "no patch for this release",
    "changed by something else",
]


class Hunk(NamedTuple):
    starts: tuple[int, int]
    """Before the patch and after it, counted from 0."""
    lines: tuple[list[bytes], list[bytes]]


def installed_release(package: str) -> str | None:
    """Without a local part, such as +cu129."""
    try:
        return version(package).partition("+")[0]
    except PackageNotFoundError:
        return None


def releases(host: str) -> list[str]:
    return sorted(path.stem.partition("-")[2] for path in FOLDER.glob(f"{host}-*.patch"))


def _read(host: str) -> dict[Path, list[Hunk]]:
    spec = find_spec(host)
    assert spec and spec.origin
    root = Path(spec.origin).parents[1]
    files: dict[Path, list[Hunk]] = {}
    patch = (FOLDER / f"{host}-{installed_release(host)}.patch").read_bytes()
    for name, body in re.findall(rb"(?ms)^\+\+\+ b/(\S+)\n(.*?)(?=^--- a/|\Z)", patch):
        hunks = files[root / name.decode()] = []
        for old, new, text in re.findall(rb"(?ms)^@@ -(\d+)\S* \+(\d+)\S* @@\n(.*?)(?=^@@ |\Z)", body):
            before, after = ([line[1:] for line in text.splitlines(True) if line[0] != mark] for mark in b"+-")
            hunks.append(Hunk((int(old) - 1, int(new) - 1), (before, after)))
    return files


def _rewritten(text: bytes, hunks: list[Hunk], *, backward: bool) -> bytes | None:
    """None unless every hunk fits at its own line."""
    lines = text.splitlines(True)
    for hunk in reversed(hunks):
        found = slice(hunk.starts[backward], hunk.starts[backward] + len(hunk.lines[backward]))
        if lines[found] != hunk.lines[backward]:
            return None
        lines[found] = hunk.lines[not backward]
    return b"".join(lines)


def _plan(host: str, *, backward: bool) -> dict[Path, bytes] | None:
    """The new text of each file that is not yet as asked. None if a file is neither patched nor the release's."""
    plan = {}
    for path, hunks in _read(host).items():
        text = path.read_bytes() if path.exists() else b""
        patched = _rewritten(text, hunks, backward=True) is not None
        if (other := _rewritten(text, hunks, backward=patched)) is None:
            return None
        if patched == backward:
            plan[path] = other
    return plan


def state(host: str) -> State:
    if (release := installed_release(host)) is None:
        return "not installed"
    if release not in releases(host):
        return "no patch for this release"
    if (unpatched := _plan(host, backward=False)) is None:
        return "changed by something else"
    if not unpatched:
        return "applied"
    return "partly applied" if _plan(host, backward=True) else "not applied"


def is_applied(host: str) -> bool:
    return state(host) == "applied"


def change(hosts: Iterable[str], *, revert: bool) -> list[str]:
    """Changes all of the hosts or none, and completes a change that was killed. Returns those that it changed."""
    plan: dict[Path, bytes] = {}
    changed = []
    for host in hosts:
        found, release = state(host), installed_release(host)
        remedies = {
            "not installed": f"{host} is not installed in this environment",
            "no patch for this release": f"no patch fits {host} {release}: install {' or '.join(releases(host))}",
            "changed by something else": f"{host}'s files are not those of release {release}: reinstall it",
        }
        if found in remedies:
            raise SettingError(f"{remedies[found]}. Nothing was changed")
        if files := _plan(host, backward=revert):
            plan |= files
            changed.append(host)
    _replace_all(plan)
    return changed


def _replace_all(plan: dict[Path, bytes]) -> None:
    """Installers share files between environments by hard links, so nothing is written in place."""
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
