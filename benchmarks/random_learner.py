"""For `verl_step.py`, through `model.external_lib`: the learner draws its weights on the GPU, and reads no file."""

import torch
from qwen3 import randomize
from transformers import AutoModelForCausalLM


def _draw(config, **unused):
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return randomize(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))


AutoModelForCausalLM.from_pretrained = _draw
