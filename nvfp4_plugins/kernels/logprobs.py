"""Log-softmax and token scoring. The softmax's sum is taken in fixed point, so it is the same in any order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

UNIT = tl.constexpr(float(1 << 43))
"""The fixed-point value of 1, which is the sum's largest term. 2^20 such terms fit in an int64."""
STEP = tl.constexpr(8192)


@triton.jit
def _tempered(x: tl.tensor, temperature: float | None) -> tl.tensor:
    x = x.to(tl.float32)
    return x if temperature is None else tl.div_rn(x, tl.full(x.shape, 1.0, tl.float32) * temperature)


@triton.jit
def _normalizer(ROW: tl.tensor, LIMIT: tl.constexpr, temperature: float | None) -> tuple[tl.tensor, ...]:
    """Returns a row's largest temperature-scaled logit, the log of its softmax's sum, and its entropy."""
    n = tl.arange(0, STEP)
    tops = tl.full((STEP,), -float("inf"), tl.float32)
    for first in range(0, LIMIT, STEP):
        tops = tl.maximum(tops, tl.load(ROW + first + n, first + n < LIMIT, -float("inf")).to(tl.float32))
    top = _tempered(tl.max(tops), temperature)

    sums, moments = tl.zeros((STEP,), tl.int64), tl.zeros((STEP,), tl.float32)
    for first in range(0, LIMIT, STEP):
        shifted = _tempered(tl.load(ROW + first + n, first + n < LIMIT, -float("inf")), temperature) - top
        term = tl.exp(shifted)
        sums += (term * UNIT).to(tl.int64)
        moments += tl.where(term == 0, 0.0, term * shifted)
    total = tl.sum(sums).to(tl.float64) / UNIT
    log_total = tl.log(total).to(tl.float32)
    return top, log_total, log_total - tl.sum(moments) / total.to(tl.float32)


@triton.jit
def _log_softmax(X: tl.tensor, Y: tl.tensor, V: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * V
    top, log_total, _ = _normalizer(X + row, V, None)
    for first in range(0, V, STEP):
        n = first + tl.arange(0, STEP)
        tl.store(Y + row + n, tl.load(X + row + n, n < V).to(tl.float32) - top - log_total, n < V)


def log_softmax(logits: Tensor) -> Tensor:
    """Returns the FP32 log-probabilities of logits [rows, vocabulary]. See `reference.strict.log_softmax`."""
    result = torch.empty_like(logits, dtype=torch.float32)
    _log_softmax[(len(logits),)](logits, result, logits.shape[1], num_warps=16, enable_fp_fusion=False)
    return result


@triton.jit
def _score(
    X: tl.tensor, LABELS: tl.tensor, LOGPROB: tl.tensor, ENTROPY: tl.tensor, LSE: tl.tensor,
    temperature: float | None, V: tl.constexpr, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    top, log_total, entropy = _normalizer(X + token * V, LIMIT, temperature)
    label = tl.load(LABELS + token)
    logit = _tempered(tl.load(X + token * V + label, (label >= 0) & (label < LIMIT), -float("inf")), temperature)
    tl.store(LOGPROB + token, logit - top - log_total)
    tl.store(ENTROPY + token, entropy)
    tl.store(LSE + token, top + log_total)


def score(logits: Tensor, labels: Tensor, temperature: float, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the labels' log-probabilities, the entropies and the log-sum-exps. See `reference.strict.score`."""
    logprob, entropy, lse = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3))
    _score[(len(logits),)](
        logits, labels, logprob, entropy, lse, None if temperature == 1 else temperature, logits.shape[1], limit,
        num_warps=16, enable_fp_fusion=False,
    )  # fmt: skip
    return logprob, entropy, lse


@triton.jit
def _score_backward(
    D_LOGPROB: tl.tensor, D_ENTROPY: tl.tensor, X: tl.tensor, LABELS: tl.tensor, ENTROPY: tl.tensor, LSE: tl.tensor,
    DX: tl.tensor, inv_temperature: float, V: tl.constexpr, LIMIT: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    logprob = tl.load(X + token * V + n, n < V).to(tl.float32) * inv_temperature - tl.load(LSE + token)
    p = tl.exp(logprob)
    grad = tl.load(D_LOGPROB + token) * ((n == tl.load(LABELS + token)).to(tl.float32) - p)
    grad -= tl.load(D_ENTROPY + token) * p * (logprob + tl.load(ENTROPY + token))
    tl.store(DX + token * V + n, tl.where(n < LIMIT, grad * inv_temperature, 0.0).to(tl.bfloat16), n < V)


def score_backward(
    d_logprob: Tensor, d_entropy: Tensor, logits: Tensor, labels: Tensor, entropy: Tensor, lse: Tensor,
    temperature: float, limit: int,
) -> Tensor:  # fmt: skip
    """Returns the BF16 gradient of `score`'s logits. See `reference.strict.score_backward`."""
    d_logits, (count, vocab) = torch.empty_like(logits), logits.shape
    _score_backward[(count, triton.cdiv(vocab, 2048))](
        d_logprob, d_entropy, logits, labels, entropy, lse, d_logits, 1 / temperature, vocab, limit, 2048
    )
    return d_logits
