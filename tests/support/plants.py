"""Faults to plant in a sampler before a diagnosis. Another process must be able to import them."""

import torch

LAYER = 1


def weight_byte(sampler):
    sampler.experts(LAYER)[0].down_proj.codes.data[3, 0, 0, 5, 7] ^= 0x88


def scale(sampler):
    sampler.experts(LAYER)[0].gate_up_proj.block_scales.data[2, 0, 0, 9, 1] -= 8


def _on_rank_1(probe):
    if probe.worker.rank == 1:
        probe.layers[LAYER].nvfp4_store.packed().gate_up_proj.block_scales.data[1, 0, 0, 9, 1] -= 8
        norm = f"layers.{LAYER + 1}.post_attention_layernorm.weight"
        next(weight for name, weight in probe.model.named_parameters() if name.endswith(norm)).data[:8] *= 2


def second_rank(sampler):
    """In vLLM's second rank only: a scale of its second expert, and a norm of the next layer."""
    sampler.on_ranks(_on_rank_1)


def route(sampler):
    """Every tenth token's last choice becomes the expert that the router likes least."""
    block = sampler.model.model.layers[LAYER].mlp

    def flip(module, inputs):
        x, index, weights = inputs
        logits, index = torch.nn.functional.linear(x, block.gate.weight), index.clone()
        chosen = logits[:, 0].view(torch.int16) % 10 == 0
        index[:, -1] = torch.where(chosen, logits.argmin(-1), index[:, -1])
        return x, index, weights

    block.experts.register_forward_pre_hook(flip)
