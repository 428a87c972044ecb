"""Pinned memory needs a GPU driver. Importing this makes torch ignore requests for it."""

import functools
from typing import Any

import torch


def _unpinned(make: Any) -> Any:
    return functools.wraps(make)(lambda *arguments, pin_memory=False, **keywords: make(*arguments, **keywords))


# `with torch.device(...)` caches the factory functions on first use, and must see them before they are wrapped.
with torch.device("cpu"):
    torch.empty(0)
for name in ("empty", "tensor", "zeros"):
    setattr(torch, name, _unpinned(getattr(torch, name)))
torch.Tensor.pin_memory = lambda self, *arguments: self  # type: ignore[method-assign]
