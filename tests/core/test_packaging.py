"""The package as users install it, away from the checkout."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

USE = """
import importlib.metadata, pkgutil, sys, torch, nvfp4_plugins
from nvfp4_plugins.plugins.manager import Plugins
assert nvfp4_plugins.__file__.startswith(sys.argv[1])
assert nvfp4_plugins.quantize(torch.ones(1, 16)).dequantize().tolist() == [[1.0] * 16]
assert Plugins.requested({"nvfp4": {"preset": "miles"}}).implement("export_weights")
from nvfp4_plugins import patching
assert patching.releases("vllm") and not patching.FOLDER.is_symlink()
(found,) = importlib.metadata.distributions(path=[sys.argv[1]])
print(*sorted(point.group for point in found.entry_points))
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_runs(tmp_path, source):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    uv, site, requirement = ROOT / ".venvs/uv/bin/uv", tmp_path / "site", f"git+{ROOT.as_uri()}"
    environment = {**os.environ, "UV_NATIVE_TLS": "1", "PYTHONPATH": str(site)}
    if source == "wheel":
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
        subprocess.run([uv, "build", "-q", "-o", tmp_path, tmp_path / "clone"], check=True, env=environment)
        (requirement,) = tmp_path.glob("*.whl")
    install = [uv, "pip", "install", "-q", "--no-deps", "--python", sys.executable, "--target", site, requirement]
    subprocess.run(install, check=True, env=environment)

    groups = subprocess.check_output([sys.executable, "-c", USE, site], cwd=tmp_path, env=environment, text=True)
    assert (
        groups
        == "console_scripts nvfp4_plugins sglang.srt.plugins verl.plugins vllm.general_plugins vllm.platform_plugins\n"
    )
    tracked = subprocess.check_output(
        ["git", "ls-tree", "-r", "--name-only", "HEAD", "nvfp4_plugins"], cwd=ROOT, text=True
    )
    assert [name for name in tracked.split() if not (site / name).exists()] == []
