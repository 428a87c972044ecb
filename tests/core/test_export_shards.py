"""verl's FSDP shards under another torch than wrote them, as when a policy is exported where it is served."""

import shutil

import torch
import transformers
from helpers import ROOT

from nvfp4_plugins.export.source import open_source


def test_two_replicas_of_two_uneven_shards_from_torch_2_11_give_the_weight(tmp_path):
    shutil.copytree(ROOT / "tests/stored/verl-fsdp2", tmp_path, dirs_exist_ok=True)
    transformers.Qwen3MoeConfig().save_pretrained(tmp_path / "huggingface")
    assert torch.equal(open_source(str(tmp_path)).tensors["weight"].read(), torch.arange(10.0).view(5, 2))
