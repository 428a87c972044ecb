"""Brings gpt-oss's expert parameters into the layout that `ops.experts` takes."""

from typing import Any

import torch
from torch import Tensor

from ..reference import layout as reference
from .backend import backend, on_device


def _run(name: str, weight: Tensor, interleaved: bool) -> Tensor:
    if weight.is_meta or not weight.numel():
        return getattr(reference, name)(weight, interleaved)
    with on_device(weight):
        return getattr(backend("layout", weight.device), name)(weight.contiguous(), interleaved)


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, interleaved: bool) -> Tensor:
        ctx.interleaved = interleaved
        return _run("transposed", weight, interleaved)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _run("restored", grad, ctx.interleaved), None


def transposed(weight: Tensor, interleaved: bool = False) -> Tensor:
    """Transposes [E, K, N] to contiguous BF16 [E, N, K]. If `interleaved`, the even columns become the first rows."""
    return _Transposed.apply(weight, interleaved)


def deinterleaved(x: Tensor) -> Tensor:
    """Reorders the last dimension so that the values at even indices come before those at odd indices."""
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)
