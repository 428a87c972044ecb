"""Faults to plant in a sampler before a diagnosis. Another process must be able to import them."""

import torch

LAYER = 1


def weight_byte(sampler):
    sampler.experts(LAYER).down_proj.codes.data[3, 0, 0, 5, 7] ^= 0x88


def scale(sampler):
    sampler.experts(LAYER).gate_up_proj.block_scales.data[2, 0, 0, 9, 1] -= 8


def route(sampler):
    """Every tenth token's last choice becomes the expert that the router likes least."""
    model = sampler.model if hasattr(sampler, "model") else sampler._worker.get_model().model

    def flip(module, inputs, output):
        logits, weights, index = output
        chosen = logits[:, 0].view(torch.int16) % 10 == 0
        index[:, -1] = torch.where(chosen, logits.argmin(-1), index[:, -1])
        return logits, weights, index

    model.model.layers[LAYER].mlp.gate.register_forward_hook(flip)
