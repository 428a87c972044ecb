"""The package as users install it, away from the checkout."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import tomllib
from helpers import ROOT
from installations import declare
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from nvfp4_plugins import __version__

UV = ROOT / ".venvs/uv/bin/uv"
ENVIRONMENT = {**os.environ, "UV_NATIVE_TLS": "1"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DEPENDENCIES = [*map(Requirement, PROJECT["dependencies"])]
EXTRAS = [Requirement(text) for extra in PROJECT["optional-dependencies"].values() for text in extra]
# The distributions whose names are not those of their modules.
PROVIDERS = {
    "flashinfer": ["flashinfer-python"],
    "megatron": ["megatron-core", "megatron-bridge"],
    "transfer_queue": ["TransferQueue"],
    "yaml": ["pyyaml"],
}
USE = """
import importlib.metadata, pkgutil, sys, torch, nvfp4_plugins
from nvfp4_plugins.plugins.manager import Plugins
assert nvfp4_plugins.__file__.startswith(sys.argv[1])
assert nvfp4_plugins.quantize(torch.ones(1, 16)).dequantize().tolist() == [[1.0] * 16]
assert Plugins.requested({"nvfp4": {"preset": "miles"}}).implement("export_weights")
from nvfp4_plugins import patching
assert patching.releases("vllm") and not patching.FOLDER.is_symlink()
(found,) = importlib.metadata.distributions(path=[sys.argv[1]])
print(*sorted(found.entry_points.groups))
"""


def git(folder, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=folder, text=True)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree as a commit of its own, without the files that git ignores."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    folder = tmp_path_factory.mktemp("checkout")
    for name in git(ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "The working tree")
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([UV, "build", "-q", "-o", folder, checkout], check=True, env=ENVIRONMENT)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_runs(tmp_path, checkout, wheel, source):
    site, requirement = tmp_path / "site", wheel if source == "wheel" else f"git+{checkout.as_uri()}"
    environment = {**ENVIRONMENT, "PYTHONPATH": str(site)}
    install = [UV, "pip", "install", "-q", "--no-deps", "--python", sys.executable, "--target", site, requirement]
    subprocess.run(install, check=True, env=environment)

    groups = subprocess.check_output([sys.executable, "-c", USE, site], cwd=tmp_path, env=environment, text=True)
    assert (
        groups
        == "console_scripts nvfp4_plugins sglang.srt.plugins verl.plugins vllm.general_plugins vllm.platform_plugins\n"
    )
    assert [name for name in git(checkout, "ls-files", "nvfp4_plugins").split() if not (site / name).exists()] == []


def test_the_version_is_later_than_that_of_every_release():
    """pip skips a wheel or a git URL whose version is installed already."""
    reports = [json.loads(path.read_bytes()) for path in ROOT.glob("tests/stored/*/diagnosis.json")]
    assert Version(__version__) > max(Version(report["platform"]["nvfp4-plugins"]) for report in reports)


def changed_by_installing(environment, *requirements):
    """The packages that a dry run would add or replace. None if it needs one from an index."""
    command = [UV, "pip", "install", "--dry-run", "--no-index", "--python", environment, *requirements]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    return None if done.returncode else set(re.findall(r"^ [-+] ([\w-]+)", done.stderr, re.M))


@pytest.mark.parametrize(
    "name", sorted({path.name.partition(".")[0] for path in ROOT.glob("ci/requirements/*")} - {"gpu-only"})
)
def test_installing_changes_no_package_of_an_engines_environment(wheel, name):
    if not (ROOT / ".venvs" / name / "stamp").exists():
        pytest.skip(f"`ci/env.sh {name}` has not run")
    assert changed_by_installing(ROOT / ".venvs" / name, wheel) == {"nvfp4-plugins"}


@pytest.mark.parametrize("release", ["0.0.1", "999"])
def test_installing_changes_no_package_whatever_an_engine_pins(tmp_path, wheel, release):
    subprocess.run([UV, "venv", "-q", "--python", sys.executable, tmp_path], check=True)
    for dependency in DEPENDENCIES:
        declare(next(tmp_path.glob("lib/*/site-packages")), dependency.name, release)
    assert changed_by_installing(tmp_path, wheel) == {"nvfp4-plugins"}
    assert changed_by_installing(tmp_path, wheel, "transformers>=5.9,<6") is None


def imported_modules():
    modules = set()
    for path in (ROOT / "nvfp4_plugins").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    return modules - {"nvfp4_plugins"}


def test_the_dependencies_and_extras_are_what_the_package_imports():
    modules = imported_modules() - sys.stdlib_module_names
    imported = {canonicalize_name(name) for module in modules for name in PROVIDERS.get(module, [module])}
    # transformers needs jinja2 for chat templates, but does not ask for it.
    assert imported | {"jinja2"} == {canonicalize_name(each.name) for each in DEPENDENCIES + EXTRAS}
    assert [str(each) for each in DEPENDENCIES + EXTRAS if each.specifier] == []


def test_the_package_holds_no_mock_and_poses_as_no_other_distribution(wheel):
    assert not imported_modules() & {"unittest", "mock", "pytest"}
    folders = {part for name in zipfile.ZipFile(wheel).namelist() for part in name.split("/")[:-1]}
    assert {name for name in folders if name.endswith("-info")} == {f"nvfp4_plugins-{__version__}.dist-info"}
