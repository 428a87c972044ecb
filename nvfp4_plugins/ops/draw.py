"""Samples a token from each row of logits, from the same fixed-point masses that give its log-probability."""

import torch
from torch import Tensor

from .backend import backend, on_device


def draw(logits: Tensor, uniforms: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Samples one token per row. Returns the tokens (int32), their log-probabilities and their ranks, each [rows].

    `logits` are FP32 [rows, vocabulary], already masked and divided by the temperature. A row's token is the first
    whose cumulative probability exceeds the row's FP64 uniform, which PyTorch's generator draws by default. The
    log-probabilities match `strict.log_softmax` bit for bit. A rank counts the tokens that are at least as likely.
    """
    if uniforms is None:
        uniforms = torch.rand(len(logits), dtype=torch.float64, device=logits.device)
    with on_device(logits):
        return backend("draw", logits.device).draw(logits.contiguous(), uniforms)
