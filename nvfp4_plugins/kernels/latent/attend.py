"""Launches latent attention on absorbed queries [tokens, heads, rank + rope]. The output is [tokens, heads, rank]."""

import functools
from types import ModuleType
from typing import Any

import torch
import triton
from torch import Tensor

from ...operands import KvCache
from ...sequences import Sequences
from .. import launch
from ..attention import settings
from ..attention.choice import load_checked
from ..attention.decode import merge_parts
from ..attention.decode_plan import Plan, make_plan, most_segments
from ..attention.softmax import LOG2_E
from ..attention.walk import describe_keys
from ..sizes import next_power_of_2
from . import portable

HOPPER_SIZES = 512, 576
"""The only rank and latent size (rank + rope) that `hopper` supports."""
FURTHER_JOBS = 512
"""The most jobs that splitting may add to decode. This many fill a GPU several times over, and bound scratch memory."""


def choose(latents: Tensor, rank: int) -> ModuleType:
    """Returns the module `hopper` if it supports these latents [..., rank + rope] and their GPU, or else `portable`."""
    aligned = latents.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in latents.stride()[:-1])
    fits = aligned and (rank, latents.shape[-1]) == HOPPER_SIZES and launch._is_hopper(latents.device)
    return (_load(latents.device) if fits else None) or portable


@functools.cache
def _load(device: torch.device) -> ModuleType | None:
    return load_checked(f"{__package__}.hopper", "latent attention", find_fault, device)


def _launch(
    kernels: ModuleType, jobs: int, q: Tensor, latents: Tensor, sequences: Sequences, scale: float, out: Tensor,
    work: tuple[Any, ...],
) -> None:  # fmt: skip
    """Launches the kernel. `jobs` is an upper bound, because only the GPU knows the number of jobs.

    `work` holds the kernel's arguments from LSE to TILE_ENDS.
    """
    (tokens, heads, size), rank, options = q.shape, out.shape[2], kernels.SETTINGS | launch.overlap(q.device)
    programs, keys = min(jobs, settings.sm_count(q.device)), latents.unsqueeze(-2)
    if kernels is not portable:
        options["HELD"] = q.new_empty(programs, options["BM"], rank, dtype=torch.float32)
    kernels.attend_latents[(programs,)](
        q, describe_keys(KvCache(keys, keys), sequences), out, *work, scale * LOG2_E.value, tokens,
        sequences.keys.stride(0), len(sequences.key_counts), heads, rank, size, enable_fp_fusion=False, **options,
    )  # fmt: skip


def prefill(
    kernels: ModuleType, q: Tensor, latents: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None
) -> None:
    """Writes attention over flat or paged latents to `out`, and any log-sum-exps to FP32 `lse` [heads, tokens].

    With a paged cache, sequences with one query are left to `decode`.
    """
    (tokens, heads, _), rows = q.shape, kernels.SETTINGS["BM"]
    work = (
        lse,
        None,
        None,
        None,
        None,
        sequences.query_starts,
        sequences.key_counts,
        sequences.tile_ends(1, heads, rows),
    )
    _launch(kernels, tokens * heads // rows + len(sequences.key_counts), q, latents, sequences, scale, out, work)


def plan_for(kernels: ModuleType, sequences: Sequences, heads: int, page: int) -> Plan:
    """Returns the batch's decode plan. As with `attention.decode.plan_for`, another kernel must run before `decode`."""
    groups = triton.cdiv(heads, kernels.SETTINGS["BM"])
    pool = min(FURTHER_JOBS // groups, len(sequences.key_counts) * (most_segments(sequences, page) - 1))
    shares = max(1, settings.sm_count(sequences.keys.device) // groups)
    return sequences.once(("latent decode", shares, pool), lambda: make_plan(sequences, shares, pool))


def decode(
    kernels: ModuleType, q: Tensor, cache: Tensor, sequences: Sequences, plan: Plan, scale: float, out: Tensor
) -> None:
    """Writes attention to `out` for the sequences with one query. `cache` is BF16 [pages, page size, rank + rope]."""
    (_, heads, rank), count = out.shape, len(sequences.key_counts)
    pool, groups = len(plan.parts) - count, triton.cdiv(heads, kernels.SETTINGS["BM"])
    scratch, sums = (q.new_empty(pool + min(count, pool) + 1, heads, n, dtype=torch.float32) for n in (rank, 2))
    work = None, scratch, sums, plan.parts, plan.counters, None, None, None
    _launch(kernels, len(plan.parts) * groups, q, cache, sequences, scale, out, work)
    # This runs even if no sequence can be split, because it also resets the plan's job counter.
    merge_parts[(count, triton.cdiv(heads, 2))](
        scratch, sums, out, sequences.query_starts, plan.slots, plan.counters, None, heads, rank,
        max(16, next_power_of_2(rank)), BH=2, AHEAD=6, enable_fp_fusion=False, **launch.overlap(q.device),
    )  # fmt: skip


@torch.no_grad()
def find_fault(kernels: ModuleType, device: torch.device) -> str | None:
    """Compares `kernels` with the portable one on several segments and a partial tile. Returns any fault, or None."""
    (rank, size), length, pages, heads = HOPPER_SIZES, 1500, 24, 20
    draw: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    q, cache = (torch.randn(shape, **draw).bfloat16() for shape in ((length, heads, size), (pages, 64, size)))
    table = torch.arange(pages, dtype=torch.int32, device=device)
    counts = table.new_tensor([length])
    whole, last = (
        Sequences(table.new_tensor([0, length]), counts, table[None], length),
        Sequences(table[:2], counts, table[None], 1),
    )
    plan = plan_for(kernels, last, heads, 64)
    got, want, decoded = (q.new_zeros(rows, heads, rank) for rows in (length, length, 1))
    for chosen, out in ((portable, want), (kernels, got)):
        prefill(chosen, q, cache, whole, 0.1, out, None)
    decode(kernels, q[-1:], cache, last, plan, 0.1, decoded)
    return "prefill differs" if not got.equal(want) else "decode differs" if not decoded.equal(want[-1:]) else None
