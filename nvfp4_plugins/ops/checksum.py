"""A checksum that runs where the tensor is, and has the same value on every device."""

import torch
from torch import Tensor

from .backend import backend, on_device


def checksum(tensor: Tensor) -> Tensor:
    """Returns an int64 scalar on the tensor's device that changes when a byte changes or moves.

    It detects accidental corruption, and is not cryptographic.
    """
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if len(data) % 4 or data.storage_offset() % 4 or data.data_ptr() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    with on_device(data):
        return backend("checksum", data.device).checksum(data.view(torch.int32))
