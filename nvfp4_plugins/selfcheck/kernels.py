"""Checks the kernels on this machine's GPU against the reference, and for batch invariance."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..operands import KvCache
from ..ops import strict
from ..ops.experts import experts, pack_experts
from ..ops.quantize import quantize
from ..pages import codes_and_scales, stored_head_size
from ..reference import experts as reference
from ..reference import strict as strict_reference
from ..reference.quantize import quantize as reference_quantize
from ..sequences import KEY_TILE, Sequences
from ..spec import ExecutionSpec
from .compare import batch_fault, result_fault
from .inputs import heavy_tailed

Check = Callable[[torch.device], str | None]
"""Returns what is wrong, if anything."""


def _quantizer(device: torch.device) -> str | None:
    x = heavy_tailed(device, 64, 768)
    for four_over_six in (False, True):
        pairs = zip(quantize(x, "row", four_over_six), reference_quantize(x.cpu(), "row", four_over_six))
        if not all(torch.equal(a.cpu().view(torch.uint8), b.view(torch.uint8)) for a, b in pairs):
            return "its bytes differ from the reference's"
    return None


def _experts(preset: str, device: torch.device) -> str | None:
    spec = ExecutionSpec.preset(preset)
    matrices = heavy_tailed(device, 8, 256, 256) / 16, heavy_tailed(device, 8, 256, 128) / 16
    weights, index = heavy_tailed(device, 1024, 8).softmax(-1).topk(2)
    inputs, packed = (heavy_tailed(device, 1024, 256), index, weights), pack_experts(*matrices, spec)
    got = packed(*inputs)
    if fault := result_fault(got, reference.forward(*inputs, packed.gate_up_proj, packed.down_proj, spec)[:1], 1e-3):
        return fault
    if not torch.equal(got, experts(*inputs, *matrices, spec)):
        return "learner and sampler differ"
    return batch_fault(packed, *inputs)


def _dense(device: torch.device) -> str | None:
    x, weight = heavy_tailed(device, 2048, 512), heavy_tailed(device, 2048, 512).flip(0) / 16

    def run(ops: object, x: Tensor) -> Tensor:
        return ops.log_softmax(ops.linear(ops.rms_norm(x, weight[0], 1e-6), weight, None))  # type: ignore[attr-defined]

    return result_fault(run(strict, x), [run(strict_reference, x)], 1e-4) or batch_fault(lambda x: run(strict, x), x)


def _attention(device: torch.device) -> str | None:
    length = 1100  # more than one segment of keys
    q, (k, v) = heavy_tailed(device, length, 8, 128), heavy_tailed(device, 2, length, 2, 128)

    def last(count: int) -> Sequences:
        starts, keys, first = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, count], [length], [0]))
        return Sequences(starts, keys, first, count)

    got, want = strict.attention(q, k, v, last(length), 0.1), torch.empty_like(q)
    strict_reference.attention(q, k, v, last(length), 0.1, want)
    if fault := result_fault(got, [want], 5e-3):
        return fault
    same = all(torch.equal(strict.attention(q[-n:], k, v, last(n), 0.1), got[-n:]) for n in (1, 90))
    return None if same else "decoding differs from a whole sequence"


def _int8_cache(device: torch.device) -> str | None:
    length, pages = 1100, 18
    q, (k, v) = heavy_tailed(device, length, 8, 128), heavy_tailed(device, 2, length, 2, 128)
    heads = strict.through_int8_cache(q, k, v)
    if not all(torch.equal(a.cpu(), b) for a, b in zip(heads, strict.through_int8_cache(q.cpu(), k.cpu(), v.cpu()))):
        return "its rounding differs from the reference's"

    def ints(*values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    want = strict.attention(*heads, Sequences(ints(0, length), ints(length), ints(0), length), 0.1)
    codes, scales = codes_and_scales(q.new_zeros(2, pages, 2, KEY_TILE * stored_head_size(128)), 128)
    cache, got = KvCache(*codes, *scales), torch.empty_like(q)
    for first, end in ((0, length - 1), (length - 1, length)):  # prefill, and a decode step
        sequences = Sequences(ints(0, end - first), ints(end), ints([*range(pages)]), end - first)
        slots, part = torch.arange(first, end, device=device), slice(first, end)
        strict.paged_attention(q[part], k[part], v[part], cache, slots, sequences, 0.1, got[part], None)
    return None if torch.equal(got, want) else "learner and sampler differ"


CHECKS: dict[str, Check] = {
    "quantizer": _quantizer,
    "expert layer": functools.partial(_experts, "default"),
    "expert layer of preset fast": functools.partial(_experts, "fast"),
    "norm, linear and log-softmax": _dense,
    "attention": _attention,
    "8-bit KV cache": _int8_cache,
}
