"""Samples a token from each row of logits, from the same fixed-point masses that give its log-probability."""

import torch
from torch import Tensor

from .backend import backend, on_device


def draw(logits: Tensor, uniforms: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens (int32), their log-probabilities with the bits of `strict.log_softmax`, and their ranks.

    `logits` are FP32 [rows, vocabulary], already tempered and masked, and each result is [rows]. A row's token is the
    first at which the running share of the mass exceeds its FP64 uniform. By default PyTorch's generator draws those.
    A rank counts the tokens that are at least as likely.
    """
    if uniforms is None:
        uniforms = torch.rand(len(logits), dtype=torch.float64, device=logits.device)
    with on_device(logits):
        return backend("draw", logits.device).draw(logits.contiguous(), uniforms)
