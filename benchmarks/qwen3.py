"""Qwen3-30B-A3B's architecture with random weights that route as widely as trained ones."""

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

TOY = {
    "vocab_size": 256,
    "hidden_size": 128,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
"""Widths at which a benchmark can be rehearsed on a CPU."""


def make_config(layers, **changes):
    """The config's defaults are that model's widths."""
    sizes = {"num_hidden_layers": layers, "head_dim": 128, "max_position_embeddings": 40960, **changes}
    return Qwen3MoeConfig(**sizes, norm_topk_prob=True, architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16")


@torch.no_grad()
def randomize(model):
    """Large embeddings keep tokens apart in every layer. With small ones all tokens would choose the same experts."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.fill_(1)
        elif parameter.dtype == torch.bfloat16:
            parameter.normal_(0, 1 if "embed_tokens" in name else 0.02)
    return model


def make_model(layers, **changes):
    with torch.device("cuda"):
        return randomize(AutoModelForCausalLM.from_config(make_config(layers, **changes), dtype=torch.bfloat16))
