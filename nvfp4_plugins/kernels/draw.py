"""Samples a token and computes its log-probability and rank in one launch, without storing the probabilities."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .logprobs import STEP, UNIT


@triton.jit
def _load(ROW: tl.tensor, first: tl.tensor, V: tl.constexpr) -> tl.tensor:
    n = first + tl.arange(0, STEP)
    return tl.load(ROW + n, n < V, -float("inf"))


@triton.jit
def _masses(ROW: tl.tensor, first: tl.tensor, top: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Returns the softmax's unnormalized terms for one chunk of a row, in fixed point."""
    return (tl.exp(_load(ROW, first, V) - top) * UNIT).to(tl.int64)


@triton.jit
def _draw(
    X: tl.tensor, UNIFORMS: tl.tensor, TOKENS: tl.tensor, LOGPROBS: tl.tensor, RANKS: tl.tensor,
    V: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    ROW = X + row.to(tl.int64) * V
    tops = tl.full((STEP,), -float("inf"), tl.float32)
    for first in range(0, V, STEP):
        tops = tl.maximum(tops, _load(ROW, first, V))
    top = tl.max(tops)

    # The running sums at the chunks' ends show which chunk holds the token, so only that chunk needs a prefix sum.
    firsts, running = tl.arange(0, CHUNKS) * STEP, tl.zeros((CHUNKS,), tl.int64)
    for first in range(0, V, STEP):
        running += tl.where(firsts >= first, tl.sum(_masses(ROW, first, top, V)), 0)
    total = tl.max(running)
    target = tl.minimum((tl.load(UNIFORMS + row) * total.to(tl.float64)).to(tl.int64), total - 1)
    start = tl.sum(tl.where(running <= target, STEP, 0))
    target -= tl.max(tl.where(running <= target, running, 0))
    passed = tl.cumsum(_masses(ROW, start, top, V), 0) <= target
    token = tl.minimum(start + tl.sum(passed.to(tl.int32)), V - 1)

    log_total = tl.log(total.to(tl.float64) / UNIT).to(tl.float32)
    logprob = tl.load(ROW + token) - top - log_total
    counts = tl.zeros((STEP,), tl.int32)
    for first in range(0, V, STEP):
        counts += (_load(ROW, first, V) - top - log_total >= logprob).to(tl.int32)
    tl.store(TOKENS + row, token)
    tl.store(LOGPROBS + row, logprob)
    tl.store(RANKS + row, tl.sum(counts))


def draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's sampled token, its log-probability and its rank. See `reference.draw.draw`."""
    rows, size = logits.shape
    tokens, logprobs, ranks = (logits.new_empty(rows, dtype=each) for each in (torch.int32, torch.float32, torch.int64))
    chunks = 2 << (size // STEP.value).bit_length()
    _draw[(rows,)](logits, uniforms, tokens, logprobs, ranks, size, chunks, num_warps=16, enable_fp_fusion=False)
    return tokens, logprobs, ranks
