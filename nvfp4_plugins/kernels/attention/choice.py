"""Chooses between the portable attention kernels and those for Hopper.

Gluon changes from one Triton release to the next. Under a release that has not been tested on a GPU, the Hopper kernels
are used only after a self-check has shown that they match the portable ones.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import torch
import triton

from ... import log
from ...operands import KvCache
from ...sequences import Sequences
from .. import launch
from .backward import backward
from .decode import decode, decoder, plan_for
from .prefill import prefill
from .settings import HOPPER_HEAD_SIZE

TESTED_TRITON = "3.6."


def hopper_kernels(q: torch.Tensor) -> ModuleType | None:
    """Returns the package `hopper` if it can handle the queries [tokens, heads, size], and otherwise None."""
    return _load(q.device) if len(q) and q.shape[2] == HOPPER_HEAD_SIZE and launch._is_hopper(q.device) else None


@functools.cache
def _load(device: torch.device) -> ModuleType | None:
    return load_checked(f"{__package__}.hopper", "attention", find_fault, device)


def load_checked(
    module: str, what: str, check: Callable[[ModuleType, torch.device], str | None], device: torch.device
) -> ModuleType | None:
    """Imports a module of Gluon kernels, and runs `check` on it if the Triton release is untested.

    If either step fails, it logs a warning that names `what` and returns None.
    """
    try:
        kernels = import_module(module)
        trusted = triton.__version__.startswith(TESTED_TRITON) or device.type != "cuda"
        fault = None if trusted else check(kernels, device)
    except Exception as error:  # Triton fails in many ways
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
    if fault is None:
        return kernels
    log.warn(
        f"{what} runs on the portable kernels, which give the same bits but are slower, as Hopper's "
        f"FAILED their self-check under Triton {triton.__version__}: {fault}"
    )
    return None


@torch.no_grad()
def find_fault(kernels: ModuleType, device: torch.device) -> str | None:
    """Compares `kernels` with the portable ones on several segments and a partial tile. Returns any fault, or None."""
    length, pages, scale, generator = 1500, 24, 0.1, torch.Generator(device).manual_seed(0)
    q, k, v, grad = (
        torch.randn(pages * 64, heads, HOPPER_HEAD_SIZE, generator=generator, device=device, dtype=torch.bfloat16)
        for heads in (32, 4, 4, 32)
    )
    table = torch.arange(pages, dtype=torch.int32, device=device)
    counts, cache = table.new_tensor([length]), KvCache(k[:length], v[:length])
    whole, lse = Sequences(table.new_tensor([0, length]), counts, table[:1], length), q.new_empty(32, length).float()
    got, want = torch.zeros_like(q[:length]), torch.zeros_like(q[:length])
    prefill(q[:length], cache, whole, scale, want, lse)
    kernels.prefill(q[:length], cache, whole, scale, got, torch.empty_like(lse))
    if not torch.equal(got, want):
        return "prefill differs"
    inputs = grad[:length], q[:length], k[:length], v[:length], whole, scale * 0.6931471805599453, want, lse
    if not all((a - b).norm() < 0.01 * b.norm() for a, b in zip(kernels.backward(*inputs), backward(*inputs))):
        return "the gradients differ"

    k, v = (x.unflatten(0, (pages, 64)) for x in (k, v))
    codes, scales = [(x * 30).to(torch.int8) for x in (k, v)], [x[..., 0].abs() / 30 for x in (k, v)]
    last = Sequences(table[:2], counts, table[None], 1)
    for cache in (KvCache(k, v), KvCache(*codes, *scales)):
        for choose, out in ((decoder, want), (kernels.decoder, got)):
            chosen = choose(q[:1], cache)
            decode(q[:1], cache, last, chosen, plan_for(last, cache, chosen), scale, out)
        if not torch.equal(got, want):
            return "decode differs"
    return None
