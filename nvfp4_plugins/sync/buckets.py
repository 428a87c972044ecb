"""Packs a stream of named tensors into flat buffers, for a framework whose transport sends one tensor at a time."""

import json
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_ALIGNMENT = 16


def pack(stream: Iterable[tuple[str, Tensor]], max_bytes: int) -> Iterator[tuple[Tensor, str]]:
    """Yields each flat uint8 bucket with its layout as JSON. A tensor above `max_bytes` gets a bucket of its own."""
    waiting: list[tuple[str, Tensor, int]] = []
    size = 0
    for name, tensor in stream:
        if waiting and size + tensor.nbytes > max_bytes:
            yield _filled(waiting, size)
            size = 0
        waiting.append((name, tensor, size))
        size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    if waiting:
        yield _filled(waiting, size)


def _filled(waiting: list[tuple[str, Tensor, int]], size: int) -> tuple[Tensor, str]:
    """Copies the waiting tensors into a new bucket, and clears the list so that they can be freed."""
    bucket = waiting[0][1].new_empty(size, dtype=torch.uint8)
    layout = json.dumps([(name, str(t.dtype).removeprefix("torch."), t.shape, at) for name, t, at in waiting])
    for (_, view), (_, tensor, _) in zip(unpack(bucket, layout), waiting):
        view.copy_(tensor)
    waiting.clear()
    return bucket, layout


def unpack(bucket: Tensor, layout: str) -> list[tuple[str, Tensor]]:
    """Returns the named tensors of a bucket from `pack`, as views of it."""
    views = []
    for name, dtype_name, shape, at in json.loads(layout):
        dtype = getattr(torch, dtype_name)
        views.append((name, bucket[at : at + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)))
    return views
