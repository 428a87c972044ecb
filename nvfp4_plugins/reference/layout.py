"""From gpt-oss's layout of an expert weight to the one that the expert layer takes, and back."""

import torch
from torch import Tensor


def transposed(weight: Tensor, interleaved: bool) -> Tensor:
    """BF16 [E, N, K] from [E, K, N]. If the columns are interleaved, the even ones become the first rows."""
    rows = weight.unflatten(2, (-1, 1 + interleaved)).permute(0, 3, 2, 1)
    return weight.new_empty(rows.shape, dtype=torch.bfloat16).copy_(rows).flatten(1, 2)


def restored(weight: Tensor, interleaved: bool) -> Tensor:
    """The inverse of `transposed`."""
    return weight.unflatten(1, (1 + interleaved, -1)).permute(0, 3, 2, 1).contiguous().flatten(2)
