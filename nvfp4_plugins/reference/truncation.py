"""Min-p, top-k and top-p as one threshold for each row of logits.

Masses are the fixed-point terms of the log-softmax's sum, so they add up to the same integer in any order.
"""

import torch
from torch import Tensor

_UNIT = float(1 << 43)
_CHUNK = 1 << 22  # FP64 elements at a time


def _masses(shifted: Tensor) -> Tensor:
    return (shifted.double().exp_().float() * _UNIT).long()


def _thresholds(x: Tensor, min_p: Tensor | None, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """Returns the smallest logit to keep in each row, as [rows, 1], from temperature-scaled FP32 logits."""
    ordered = x.sort(descending=True).values
    top, threshold = ordered[:, :1], torch.full_like(x[:, :1], -torch.inf)
    if min_p is not None:
        threshold = top + min_p[:, None].double().log().float()
    if top_k is not None:
        count = torch.where(top_k > 0, top_k, x.shape[1]).clamp(max=x.shape[1]).long()
        threshold = threshold.maximum(ordered.gather(1, count[:, None] - 1))
    if top_p is not None:
        sums = (_masses(ordered - top) * (ordered >= threshold)).cumsum(1)
        goal = (top_p[:, None].double() * sums[:, -1:].double()).long()
        last = (sums < goal).sum(1, keepdim=True).clamp(max=x.shape[1] - 1)
        threshold = torch.where(top_p[:, None] < 1, ordered.gather(1, last), threshold)
    return threshold


def truncate(logits: Tensor, min_p: Tensor | None, top_k: Tensor | None, top_p: Tensor | None) -> None:
    """Sets the logits that the filters drop to -inf, in place. Each setting is [rows] or None."""
    logits.masked_fill_(logits < _thresholds(logits, min_p, top_k, top_p), -torch.inf)


def _tempered(logits: Tensor, temperature: float, limit: int) -> Tensor:
    return logits[:, :limit].float() / logits.new_full((1, 1), temperature, dtype=torch.float32)


def score(
    logits: Tensor, labels: Tensor, temperature: float, limit: int,
    min_p: Tensor | None, top_k: Tensor | None, top_p: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The labels' log-probabilities among the kept tokens, the thresholds, and the kept tokens' log-sum-exps.

    A label counts as kept. The settings have one value for all rows.
    """
    step, parts = max(1, _CHUNK // limit), []
    for rows, label in zip(logits.split(step), labels[:, None].split(step)):
        x = _tempered(rows, temperature, limit)
        settings = (None if value is None else value.expand(len(x)) for value in (min_p, top_k, top_p))
        top, threshold = x.amax(1, keepdim=True), _thresholds(x, *settings)
        kept = (x >= threshold) | (label == torch.arange(limit, device=x.device))
        log_total = ((_masses(x - top) * kept).sum(1, keepdim=True).double() / _UNIT).log().float()
        chosen = x.gather(1, label.clamp(0, limit - 1)).masked_fill((label < 0) | (label >= limit), -torch.inf)
        parts.append(torch.cat([chosen - top - log_total, threshold, top + log_total], 1))
    logprob, thresholds, kept_lse = (column.contiguous() for column in torch.cat(parts).T)
    return logprob, thresholds, kept_lse


def score_backward(
    d_logprob: Tensor, d_entropy: Tensor, logits: Tensor, labels: Tensor, entropy: Tensor, lse: Tensor,
    thresholds: Tensor, kept_lse: Tensor, temperature: float, limit: int,
) -> Tensor:  # fmt: skip
    """Returns the BF16 gradient of the logits: log-probabilities use the kept tokens, and entropies use all tokens."""
    x, chosen = _tempered(logits, temperature, limit), labels[:, None] == torch.arange(limit, device=labels.device)
    kept = torch.where((x >= thresholds[:, None]) | chosen, (x - kept_lse[:, None]).exp(), 0)
    whole = x - lse[:, None]
    grad = d_logprob[:, None] * (chosen.float() - kept) - d_entropy[:, None] * whole.exp() * (whole + entropy[:, None])
    return torch.nn.functional.pad((grad / temperature).bfloat16(), (0, logits.shape[1] - limit))
