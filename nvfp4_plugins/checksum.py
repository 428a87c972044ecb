"""A checksum that runs where the tensor is, at the speed of its memory."""

import torch
from torch import Tensor


def checksum(tensor: Tensor) -> Tensor:
    """An int64 on the tensor's device that changes when a byte changes or moves. It guards against faults only."""
    data, row = tensor.reshape(-1).view(torch.uint8), 8192
    if data.numel() % row or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-data.numel() % row)])
    words = data.view(torch.int64).view(-1, row // 8)
    sums = torch.cat([words.sum(0), words.sum(1)])
    # The shift brings high bits down, where the odd weights can tell positions apart.
    return ((sums ^ (sums >> 29)) * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()
