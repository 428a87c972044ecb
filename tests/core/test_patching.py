"""The patches against whichever real packages are installed. Each one's suite runs this file."""

import os
import stat
from pathlib import Path

import pytest
from overlays import nvfp4, overlay

from nvfp4_plugins import patching
from nvfp4_plugins.errors import SettingError

INSTALLED = list(filter(patching.installed_release, patching.PACKAGES))
each_package = pytest.mark.parametrize(
    "package", INSTALLED or [pytest.param(None, marks=pytest.mark.skip(reason="nothing to patch"))]
)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Hard links to copies of the files that the installed packages' patches touch, as uv installs them."""
    real = {package: patching._read(package) for package in INSTALLED}
    moved = {package: {} for package in INSTALLED}
    for index, (package, path) in enumerate([(name, path) for name, paths in real.items() for path in paths]):
        (tmp_path / f"{index}.cached").write_bytes(path.read_bytes())
        os.link(tmp_path / f"{index}.cached", tmp_path / f"{index}.py")
        moved[package][tmp_path / f"{index}.py"] = real[package][path]
    monkeypatch.setattr(patching, "_read", moved.__getitem__)
    return [path for package in moved for path in moved[package]]


def untouched(paths):
    return all(path.read_bytes() == path.with_suffix(".cached").read_bytes() for path in paths)


def test_every_supported_release_has_a_patch_that_says_why_and_until_when():
    from nvfp4_plugins.diagnosis.doctor import PATCH_POINTS

    assert {package: patching.releases(package) for package in patching.PACKAGES} == {
        h: sorted(PATCH_POINTS[h].RELEASES) for h in patching.PACKAGES
    }
    for path in patching.FOLDER.glob("*.patch"):
        assert "\nReason: " in path.read_text() and "\nIt can go when " in path.read_text()


@each_package
def test_the_command_applies_and_reverts_twice_over(package, tmp_path):
    environment = overlay(package, tmp_path)

    def said(action):
        done = nvfp4("patch", action, package, environment=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout.split(maxsplit=2)[2].strip()

    assert [said("status"), said("apply"), said("apply")] == ["not applied", "applied", "applied (as before)"]
    own = [path for path in tmp_path.rglob("*.py") if not path.is_symlink()]
    installed = {path: path.read_bytes() for path in patching._read(package)}
    assert len(own) == len(installed) and all(compile(path.read_text(), path, "exec") for path in own)
    assert patching.state(package) == "not applied"
    assert [said("revert"), said("revert")] == ["not applied", "not applied (as before)"]
    assert sorted(map(Path.read_bytes, own)) == sorted(installed.values())


@each_package
def test_files_are_replaced_with_their_mode_and_not_written_through(package, files):
    cached = {path: path.read_bytes() for path in files}
    for path in files:
        path.chmod(0o640)
    assert patching.change(INSTALLED, revert=False) == INSTALLED
    for path, text in cached.items():
        assert path.read_bytes() != text == path.with_suffix(".cached").read_bytes()
        assert stat.S_IMODE(path.stat().st_mode) == 0o640


@each_package
def test_a_failure_anywhere_changes_nothing(package, files, monkeypatch):
    replace = os.replace

    def full_disk(source, target):
        if target == files[-1]:
            raise OSError(28, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as broken, pytest.raises(SettingError, match=r"No space left.*Nothing was changed"):
        broken.setattr(os, "replace", full_disk)
        patching.change(INSTALLED, revert=False)
    assert untouched(files) and len(list(files[0].parent.iterdir())) == 2 * len(files)

    files[-1].write_bytes(b"# edited\n" + files[-1].read_bytes())
    with pytest.raises(SettingError, match="reinstall it"):
        patching.change(INSTALLED, revert=False)
    assert untouched(files)

    monkeypatch.setattr(patching, "version", lambda package: "9.9.9+cu130")
    with pytest.raises(SettingError, match=f"no patch fits {package} 9.9.9: install "):
        patching.change([package], revert=False)


@each_package
@pytest.mark.parametrize("revert", [False, True])
def test_a_change_that_was_killed_between_two_files_can_be_finished_or_undone(package, files, revert):
    patched = patching._plan(package, backward=False)
    *_, last = patched
    patching._replace(last, patched[last])
    assert patching.state(package) == ("partly applied" if len(patched) > 1 else "applied")
    patching.change([package], revert=revert)
    assert patching.state(package) == ("not applied" if revert else "applied")
    assert untouched(files) if revert else all(path.read_bytes() == text for path, text in patched.items())


def test_an_unknown_or_absent_package_is_named(capsys):
    from nvfp4_plugins.cli import main

    absent = next(package for package in patching.PACKAGES if package not in INSTALLED)
    assert main(["patch", "apply", "vlm"]) == main(["patch", "apply", absent]) == 2
    said = capsys.readouterr().err
    assert "did you mean 'vllm'" in said and f"{absent} is not installed" in said
