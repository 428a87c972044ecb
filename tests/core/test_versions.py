"""A library that is too old is refused by name when the plugin is used, and never before."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
from installations import declare, in_front
from tiny import tiny_config, tiny_model

from nvfp4_plugins.cli import main
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.plugins.launch import Launch
from nvfp4_plugins.plugins.nvfp4 import Nvfp4


def python(code, folder):
    return subprocess.run([sys.executable, "-c", code], env=in_front(folder), capture_output=True, text=True)


@pytest.mark.parametrize(
    ("package", "old", "needed", "name"),
    [
        ("torch", "2.10.0", "2.11", "quantize"),
        ("triton", "3.5.1", "3.6", "experts"),
        ("transformers", "5.5.3", "5.6", "convert"),
    ],
)
def test_the_api_refuses_an_old_library(tmp_path, package, old, needed, name):
    declare(tmp_path, package, old)
    done = python(f"import nvfp4_plugins.cli; print('imported'); nvfp4_plugins.{name}", tmp_path)
    assert done.stdout == "imported\n"
    assert f"needs {package} {needed} or later, and {old} is installed" in done.stderr.splitlines()[-1]


def test_training_refuses_the_transformers_that_only_serves(tmp_path, monkeypatch):
    launch = Launch(model_config=tiny_config(), features=[])
    declare(tmp_path, "transformers", "5.6.0")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SettingError, match=r"training .* needs transformers 5\.9 or later, and 5\.6\.0 is installed"):
        Nvfp4().configure(launch, {})


def test_export_refuses_an_old_safetensors(tmp_path, monkeypatch, capsys):
    tiny_model().save_pretrained(tmp_path / "model")
    declare(tmp_path, "safetensors", "0.7.0")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "out")]) == 2
    assert "needs safetensors 0.8 or later, and 0.7.0 is installed" in capsys.readouterr().err


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_vllm_loads_our_entry_point_beside_an_old_library(tmp_path):
    declare(tmp_path, "transformers", "5.5.3")
    code = "from vllm.plugins import load_general_plugins as load; load(); print('loaded'); import nvfp4_plugins.models"
    done = python(code, tmp_path)
    assert done.stdout.endswith("loaded\n") and "needs transformers 5.6" in done.stderr
