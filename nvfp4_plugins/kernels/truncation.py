"""Min-p, top-k and top-p without a sort: a bisection finds each row's threshold.

A token's mass is its term of the softmax's sum in fixed point. Counts and masses are integers, so the result depends
neither on the order of a sum nor on the path of the search.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .logprobs import STEP, UNIT, _tempered

WEIGHTLESS = tl.constexpr(30.0)
"""A logit that is at least this far below the largest one has a mass of 0."""
_SETTINGS = {"num_warps": 32, "enable_fp_fusion": False}


@triton.jit
def _load(ROW: tl.tensor, n: tl.tensor, V: tl.constexpr, LIMIT: tl.constexpr, temperature: float | None) -> tl.tensor:
    # The load is masked by V, because an odd LIMIT in its mask would prevent vectorized loads.
    x = tl.load(ROW + n, n < V, -float("inf")).to(tl.float32)
    return _tempered(tl.where(n < LIMIT, x, -float("inf")) if LIMIT < V else x, temperature)


@triton.jit
def _masses(x: tl.tensor, top: tl.tensor) -> tl.tensor:
    return (tl.exp(x - top) * UNIT).to(tl.int64)


@triton.jit
def _extremes(ROW: tl.tensor, V: tl.constexpr, LIMIT: tl.constexpr, temperature: float | None) -> tuple[tl.tensor, ...]:
    """Returns the smallest temperature-scaled logit above -inf, and the largest."""
    bottoms, tops = tl.full((STEP,), float("inf"), tl.float32), tl.full((STEP,), -float("inf"), tl.float32)
    for first in range(0, LIMIT, STEP):
        x = _load(ROW, first + tl.arange(0, STEP), V, LIMIT, None)
        bottoms, tops = tl.minimum(bottoms, tl.where(x > -float("inf"), x, float("inf"))), tl.maximum(tops, x)
    return _tempered(tl.min(bottoms), temperature), _tempered(tl.max(tops), temperature)


@triton.jit
def _kept_mass(
    ROW: tl.tensor,
    V: tl.constexpr,
    LIMIT: tl.constexpr,
    temperature: float | None,
    top: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:
    sums = tl.zeros((STEP,), tl.int64)
    for first in range(0, LIMIT, STEP):
        x = _load(ROW, first + tl.arange(0, STEP), V, LIMIT, temperature)
        sums += _masses(tl.where(x >= threshold, x, -float("inf")), top)
    return tl.sum(sums)


@triton.jit
def _search(
    ROW: tl.tensor, V: tl.constexpr, LIMIT: tl.constexpr, temperature: float | None,
    top: tl.tensor, low: tl.tensor, goal: tl.tensor, BY_MASS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the largest threshold, at least `low`, that keeps `goal` tokens, or with BY_MASS a mass of `goal`.

    Each pass moves one bound onto a logit of the row, so BF16 logits need few passes and the loop ends for any row.
    """
    high = top
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where((middle > low) & (middle <= high), middle, high)
        sums = tl.zeros((STEP,), tl.int64 if BY_MASS else tl.int32)
        above, below = tl.full((STEP,), float("inf"), tl.float32), tl.full((STEP,), -float("inf"), tl.float32)
        for first in range(0, LIMIT, STEP):
            x = _load(ROW, first + tl.arange(0, STEP), V, LIMIT, temperature)
            kept = x >= pivot
            if BY_MASS:
                sums += _masses(tl.where(kept, x, -float("inf")), top)
            else:
                sums += kept.to(tl.int32)
            above = tl.where(kept & (x < above), x, above)
            below = tl.where((x < pivot) & (x > below), x, below)
        enough = tl.sum(sums) >= goal
        low, high = tl.where(enough, tl.min(above), low), tl.where(enough, high, tl.max(below))
    return low


@triton.jit
def _threshold(
    ROW: tl.tensor, V: tl.constexpr, LIMIT: tl.constexpr, temperature: float | None,
    MIN_P: tl.tensor | None, TOP_K: tl.tensor | None, TOP_P: tl.tensor | None, index: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Returns the largest temperature-scaled logit, and the smallest one to keep under the settings at `index`."""
    low, top = _extremes(ROW, V, LIMIT, temperature)
    if MIN_P is not None:
        low = tl.maximum(low, top + tl.log(tl.load(MIN_P + index).to(tl.float64)).to(tl.float32))
    if TOP_K is not None:
        count = tl.load(TOP_K + index)
        if (count > 0) & (count < LIMIT):
            low = _search(ROW, V, LIMIT, temperature, top, low, count, False)
    if TOP_P is not None:
        share = tl.load(TOP_P + index)
        if share < 1:
            total = _kept_mass(ROW, V, LIMIT, temperature, top, low)
            goal = (share.to(tl.float64) * total.to(tl.float64)).to(tl.int64)
            low = _search(ROW, V, LIMIT, temperature, top, tl.maximum(low, top - WEIGHTLESS), goal, True)
    return top, low


@triton.jit
def _truncate(
    X: tl.tensor, MIN_P: tl.tensor | None, TOP_K: tl.tensor | None, TOP_P: tl.tensor | None, stride: int,
    V: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    ROW = X + row * stride
    _, threshold = _threshold(ROW, V, V, None, MIN_P, TOP_K, TOP_P, row)
    for first in range(0, V, STEP):
        n = first + tl.arange(0, STEP)
        x = tl.load(ROW + n, n < V)
        tl.store(ROW + n, tl.where(x < threshold, -float("inf"), x), n < V)


def truncate(logits: Tensor, min_p: Tensor | None, top_k: Tensor | None, top_p: Tensor | None) -> None:
    """Sets the logits that the filters drop to -inf, in place. See `reference.truncation.truncate`."""
    _truncate[(len(logits),)](logits, min_p, top_k, top_p, logits.stride(0), logits.shape[1], **_SETTINGS)


@triton.jit
def _truncated_score(
    X: tl.tensor, LABELS: tl.tensor, LOGPROB: tl.tensor, THRESHOLD: tl.tensor, KEPT_LSE: tl.tensor,
    MIN_P: tl.tensor | None, TOP_K: tl.tensor | None, TOP_P: tl.tensor | None,
    temperature: float | None, V: tl.constexpr, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    ROW = X + token * V
    top, threshold = _threshold(ROW, V, LIMIT, temperature, MIN_P, TOP_K, TOP_P, 0)
    label = tl.load(LABELS + token)
    logit = _tempered(tl.load(ROW + label, (label >= 0) & (label < LIMIT), -float("inf")), temperature)
    mass = _kept_mass(ROW, V, LIMIT, temperature, top, threshold)
    mass += _masses(tl.where(logit < threshold, logit, -float("inf")), top)
    log_total = tl.log(mass.to(tl.float64) / UNIT).to(tl.float32)
    tl.store(LOGPROB + token, logit - top - log_total)
    tl.store(THRESHOLD + token, threshold)
    tl.store(KEPT_LSE + token, top + log_total)


def score(
    logits: Tensor, labels: Tensor, temperature: float, limit: int,
    min_p: Tensor | None, top_k: Tensor | None, top_p: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the labels' log-probabilities, the thresholds and the log-sum-exps. See `reference.truncation.score`."""
    logprob, thresholds, kept_lse = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3))
    _truncated_score[(len(logits),)](
        logits, labels, logprob, thresholds, kept_lse, min_p, top_k, top_p,
        None if temperature == 1 else temperature, logits.shape[1], limit, **_SETTINGS,
    )  # fmt: skip
    return logprob, thresholds, kept_lse


@triton.jit
def _truncated_score_backward(
    D_LOGPROB: tl.tensor, D_ENTROPY: tl.tensor, X: tl.tensor, LABELS: tl.tensor, ENTROPY: tl.tensor, LSE: tl.tensor,
    THRESHOLD: tl.tensor, KEPT_LSE: tl.tensor, DX: tl.tensor, temperature: float | None,
    inv_temperature: float, V: tl.constexpr, LIMIT: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    x, chosen = _tempered(tl.load(X + token * V + n, n < V), temperature), n == tl.load(LABELS + token)
    kept = tl.where((x >= tl.load(THRESHOLD + token)) | chosen, tl.exp(x - tl.load(KEPT_LSE + token)), 0.0)
    whole = x - tl.load(LSE + token)
    grad = tl.load(D_LOGPROB + token) * (chosen.to(tl.float32) - kept)
    grad -= tl.load(D_ENTROPY + token) * tl.exp(whole) * (whole + tl.load(ENTROPY + token))
    tl.store(DX + token * V + n, tl.where(n < LIMIT, grad * inv_temperature, 0.0).to(tl.bfloat16), n < V)


def score_backward(
    d_logprob: Tensor, d_entropy: Tensor, logits: Tensor, labels: Tensor, entropy: Tensor, lse: Tensor,
    thresholds: Tensor, kept_lse: Tensor, temperature: float, limit: int,
) -> Tensor:  # fmt: skip
    """Returns the BF16 gradient of the logits. See `reference.truncation.score_backward`."""
    d_logits, (count, vocab) = torch.empty_like(logits), logits.shape
    _truncated_score_backward[(count, triton.cdiv(vocab, 2048))](
        d_logprob, d_entropy, logits, labels, entropy, lse, thresholds, kept_lse, d_logits,
        None if temperature == 1 else temperature, 1 / temperature, vocab, limit, 2048,
    )  # fmt: skip
    return d_logits
