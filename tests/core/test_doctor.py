import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT
from installations import declare, in_front

from nvfp4_plugins.cli import main
from nvfp4_plugins.decoder import families
from nvfp4_plugins.diagnosis.doctor import attachment, imports, packages
from nvfp4_plugins.ops import strict
from nvfp4_plugins.selfcheck.kernels import CHECKS


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def details(results, status):
    return {result.subject: result.detail for result in results if result.status == status}


def test_a_good_installation_passes(capsys):
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert "the reference path" in said and said.count("self-check passed") == 6
    assert all(family in said for family in families.FAMILIES) and "cannot be loaded" not in said


def test_it_reports_packages_and_libraries_that_raise_exit_or_crash(tmp_path):
    for name, release, code in [
        ("verl", "0.9.1", "raise SystemExit('no driver')"),
        ("vllm", "0.24.0", "import os; os.kill(os.getpid(), 9)"),
        ("sglang", "0.5.12", "print('noise'); raise ValueError('qwen3_asr is\\n already used')"),
        ("torch", "2.11.0", "raise OSError('libcudart.so is missing')"),
        ("transformers", "not.a.version", "raise RuntimeError('half installed')"),
    ]:
        declare(tmp_path, name, release)
        (tmp_path / f"{name}.py").write_text(code)
    declare(tmp_path, "openrlhf", "0.11.2")
    command = [Path(sys.prefix, "bin", "nvfp4"), "doctor"]
    done = subprocess.run(command, env=in_front(tmp_path), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "") and "noise" not in done.stdout
    failed = {line[8:42].strip(): line for line in done.stdout.splitlines() if line.startswith("FAILED")}
    for subject, cause in {
        "libraries": "not.a.version",
        "verl import": "SystemExit: no driver",
        "openrlhf import": "No module named 'openrlhf'",
        "vllm import": "crashed",
        "sglang import": "ValueError: qwen3_asr is already used",
        "models": "half installed",
        "kernels": "libcudart.so is missing",
    }.items():
        assert cause in failed[subject]


@pytest.mark.parametrize(("library", "status"), [("libcuda.so.1", "note"), ("libnuma.so.1", "FAILED")])
def test_a_missing_driver_is_no_fault_of_the_installation(site, library, status):
    """As in SGLang's kernel library, the cause comes at the end of a long message."""
    message = f"Could not load any library! {'Attempted a location. ' * 30}{library}: cannot open shared object file"
    (site / "sglang.py").write_text(f"raise ImportError({message!r})")
    (result,) = imports.framework("sglang")
    assert result.status == status and library in result.detail and len(result.detail) < 500
    assert ("on a GPU node" in result.detail) == (status == "note")


@pytest.mark.parametrize(
    ("release", "status", "text"),
    [("2.10.0", "FAILED", "torch 2.11 or later"), ("2.11.0a0+nv", "ok", "2.11.0a0"), ("9.0", "note", "untested")],
)
def test_a_library_is_too_old_fine_or_untested(site, release, status, text):
    declare(site, "torch", release)
    assert text in details(packages.libraries(), status)["torch"]


@pytest.mark.parametrize(("package", "failed"), [("sglang", []), ("verl", ["transformers for training"])])
def test_sglangs_own_transformers_serves_but_does_not_train(site, package, failed):
    declare(site, "transformers", "5.6.0")
    declare(site, package, packages.PATCH_POINTS[package].RELEASES[0])
    assert list(details(packages.libraries(), "FAILED")) == failed


def test_a_broken_pin_is_named_and_those_of_extras_are_not(site):
    declare(site, "sglang", "0.5.12", "transformers==5.6.0", "torch>=2", "absent-kernels==1", "numpy<1; extra == 'old'")
    declare(site, "vllm", "0.24.0", "torch>=2")
    found = f"it declares transformers==5.6.0 (found {transformers.__version__})"
    assert details(packages.pins(), "note") == {"sglang pins": found}


@pytest.mark.parametrize(
    ("installed", "remedy"),
    [
        ({"sglang": "0.5.12", "transformers": "5.17.0"}, "transformers==5.9.0"),
        ({"sglang": "0.5.12", "transformers": "5.9.0", "kernels": "0.12.3"}, None),
        ({"sglang": "0.5.12", "transformers": "5.6.0", "kernels": "0.19.3"}, "kernels<0.13"),
        ({"sglang": "1.0.1", "transformers": "5.19.0", "kernels": "0.19.3"}, None),
        ({"verl": "0.9.1", "megatron-core": "0.21.0"}, "megatron-core==0.19.2"),
        ({"megatron-core": "0.21.0"}, None),
    ],
)
def test_pairs_that_do_not_work_fail_with_the_manuals_remedy(site, installed, remedy):
    for name, release in installed.items():
        declare(site, name, release)
    remedies = [detail.split("'")[-2] for detail in details(packages.conflicts(), "FAILED").values()]
    assert remedies == ([remedy] if remedy else [])
    assert all(f"`{line}`" in (ROOT / "docs/install.md").read_text(encoding="utf-8") for line in remedies)


def test_it_names_the_families_that_transformers_cannot_load(monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", ("mixtral", "llama", "of_the_future"))
    results = list(imports.models())
    assert list(details(results, "ok").values()) == ["mixtral"]
    assert details(results, "note")["models that cannot be loaded"].startswith("llama, of_the_future: transformers 5.")


def test_a_hidden_entry_point_names_its_remedy(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    (detail,) = details(attachment.plugin_entry_points(), "FAILED").values()
    assert "add nvfp4_plugins to it" in detail


def test_the_self_check_rejects_wrong_kernels(monkeypatch):
    check, linear, cpu = CHECKS["norm, linear and log-softmax"], strict.linear, torch.device("cpu")
    monkeypatch.setattr(strict, "linear", lambda x, *rest: linear(x, *rest) * 1.01)
    assert "differs from the reference" in check(cpu)
    monkeypatch.setattr(strict, "linear", lambda x, *rest: linear(x, *rest) * (1.01 if len(x) == 40 else 1))
    assert "depends on its batch" in check(cpu)


def test_the_self_check_rejects_a_cache_that_is_not_the_learners(monkeypatch):
    check, cpu = CHECKS["8-bit KV cache"], torch.device("cpu")
    assert check(cpu) is None
    monkeypatch.setattr(strict, "through_int8_cache", lambda *heads: heads)
    assert check(cpu) == "learner and sampler differ"
