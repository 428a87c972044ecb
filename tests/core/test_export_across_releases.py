"""A checkpoint under another torch or transformers than wrote it, as when a policy is exported where it is served."""

import shutil

import pytest
import torch
import transformers
from exports import change_tensors
from helpers import ROOT
from packaging.version import Version
from tiny import tiny_model

from nvfp4_plugins.cli import main
from nvfp4_plugins.export.source import open_source


def test_two_replicas_of_two_uneven_shards_from_torch_2_11_give_the_weight(tmp_path):
    shutil.copytree(ROOT / "tests/stored/verl-fsdp2", tmp_path, dirs_exist_ok=True)
    transformers.Qwen3MoeConfig().save_pretrained(tmp_path / "huggingface")
    assert torch.equal(open_source(str(tmp_path)).tensors["weight"].read(), torch.arange(10.0).view(5, 2))


def one_by_one(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        module, _, projection = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts))):
                tensors[f"{module}.{expert}.{part}.weight"] = rows.clone()


@pytest.mark.parametrize("command", ["export in out", "diagnose in --sampler transformers --sequences 2 --tokens 2"])
def test_qwen3_5_as_verl_saves_it_is_read_or_the_error_names_the_release(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    tiny_model("qwen3_5_moe_text").save_pretrained("in", save_original_format=False)
    change_tensors(tmp_path / "in", one_by_one)
    too_old = Version(transformers.__version__) < Version("5.9")
    assert main(command.split()) == 2 * too_old
    assert (f"transformers {transformers.__version__} cannot join" in capsys.readouterr().err) == too_old
