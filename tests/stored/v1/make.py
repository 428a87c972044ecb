"""Wrote the files beside it, with the package of commit 8fe3e2b. See ../README.md."""

import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.cli import main
from nvfp4_plugins.errors import GapError
from nvfp4_plugins.learners.scored import Scored

torch.manual_seed(0)
Path("spec.yaml").write_text(ExecutionSpec.preset("miles", bf16_last_layers=0.5).to_yaml())
sizes = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 512}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
sizes |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
config = transformers.Qwen3MoeConfig(**sizes, initializer_range=0.1)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
convert(model, ExecutionSpec.load("spec.yaml")).save_pretrained("checkpoint")

values = {"hidden": torch.randn(8, 32).bfloat16(), "weights": torch.rand(8, 2).bfloat16()}
values["index"] = torch.rand(8, 3).topk(2).indices
for index, layer in enumerate(model.model.layers):
    values[f"output.{index}"] = layer.mlp.experts(values["hidden"], values["index"], values["weights"]).detach()
save_file(values, "expert_outputs.safetensors")

assert main(["export", "checkpoint", "export"]) == 0
assert main(["export", "checkpoint", "modelopt", "--format=modelopt", "--sequences=4", "--tokens=8"]) == 0
shutil.copyfile("modelopt/nvfp4_export.json", "nvfp4_export.json")
shutil.rmtree("modelopt")
quick = "--sampler=transformers", "--sequences=4", "--tokens=8", "--step-size=1e-4"
assert main(["diagnose", "checkpoint", *quick, "--json=diagnosis.json"]) == 0

sampler, learner = torch.tensor([-1.0, -2.0, -3.0]), torch.tensor([-1.0, -2.5, -3.0])
sequence = Scored(torch.tensor([5, 6, 7]), torch.tensor([8, 9, 10]), torch.ones(3), sampler, learner)
sequence.save(GapError("the second token differs", 0, 1), Path())
