import torch

from nvfp4_plugins.cli import main
from nvfp4_plugins.diagnosis import doctor, selfcheck
from nvfp4_plugins.ops import strict


def test_a_good_installation_passes(capsys):
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert "the reference path" in said and "pip install 'verl==0.9.1'" in said and said.count("self-check passed") == 4


def test_each_failure_names_its_remedy(capsys, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    monkeypatch.setitem(doctor.LIBRARIES, "torch", "==1.0")
    assert main(["doctor"]) == 1
    said = capsys.readouterr().out
    assert "add nvfp4_plugins to it" in said and "pip install 'torch==1.0'" in said and "2 of the checks failed" in said


def test_the_self_check_rejects_wrong_kernels(monkeypatch):
    check, linear, cpu = selfcheck.CHECKS["norm, linear and log-softmax"], strict.linear, torch.device("cpu")
    monkeypatch.setattr(strict, "linear", lambda x, *rest: linear(x, *rest) * 1.01)
    assert "differs from the reference" in check(cpu)
    monkeypatch.setattr(strict, "linear", lambda x, *rest: linear(x, *rest) * (1.01 if len(x) == 40 else 1))
    assert "depends on its batch" in check(cpu)
