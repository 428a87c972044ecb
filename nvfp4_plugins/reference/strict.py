"""The operations of strict alignment outside the experts.

Sums are taken in FP64 and rounded afterwards, so the results depend neither on their order nor on the batch.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ..operands import KvCache, Rotation, SigmoidScores
from ..sequences import Sequences
from . import kv_cache
from .kv_cache import as_cached as as_cached

_CHUNK = 1 << 22  # FP64 elements at a time


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Computes x @ weight.T + bias for x [tokens, K] and weight [N, K]. The bias is added in FP32."""
    wide, y = x.double(), x.new_empty(len(x), len(weight), dtype=dtype)
    step = max(1, _CHUNK // max(x.shape))
    for first in range(0, len(weight), step):
        columns = slice(first, first + step)
        acc = (wide @ weight[columns].double().T).float()
        y[:, columns] = acc if bias is None else acc + bias[columns]
    return y


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Applies RMSNorm over the last dimension. The normalized value is rounded to BF16 before the weight scales it."""
    mean = (x.double().square().sum(-1, keepdim=True) / x.shape[-1]).float()
    return ((x.float() * (mean + eps).sqrt().reciprocal()).bfloat16() * weight).bfloat16()


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the first n values of [tokens, heads, size] against the next n, by angles of [tokens, n]."""
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    a, b, rest = x.float().split([half, half, x.shape[2] - 2 * half], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).bfloat16()


def router_weights(logits: Tensor, index: Tensor, renormalize: bool, sigmoid: SigmoidScores | None) -> Tensor:
    """Returns the routing weights [tokens, k] of the experts in `index`, in the dtype of the logits."""
    if sigmoid is None:
        return logits.gather(-1, index).softmax(-1) if renormalize else logits.softmax(-1).gather(-1, index)
    scores = logits.gather(-1, index).sigmoid()
    return (scores / (scores.sum(-1, keepdim=True) + 1e-20) if renormalize else scores) * sigmoid.scale


def _largest(x: Tensor, k: int) -> Tensor:
    return x.argsort(dim=-1, descending=True, stable=True)[:, :k].contiguous()


def _biased_scores(logits: Tensor, sigmoid: SigmoidScores) -> Tensor:
    """Returns the scores by which a sigmoid router ranks its experts, with -inf outside the best groups."""
    scores = logits.double().sigmoid().float()
    scores = scores if sigmoid.bias is None else scores + sigmoid.bias
    if sigmoid.top_groups == sigmoid.groups:
        return scores
    groups = scores.unflatten(1, (sigmoid.groups, -1))
    best = _largest(groups.topk(2).values.sum(-1), sigmoid.top_groups)
    closed = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, best, False)
    return groups.masked_fill(closed[..., None], -torch.inf).flatten(1)


def top_k(logits: Tensor, k: int, renormalize: bool, sigmoid: SigmoidScores | None = None) -> tuple[Tensor, Tensor]:
    """Weights and ids of the k best experts. A tie goes to the lower id."""
    index = _largest(logits if sigmoid is None else _biased_scores(logits, sigmoid), k)
    return router_weights(logits.double(), index, renormalize, sigmoid).float().bfloat16(), index


def spans(sequences: Sequences) -> Iterator[tuple[int, slice, int]]:
    """Yields (index, query rows without padding, number of keys) for each sequence that is not empty."""
    lengths = zip(pairwise(sequences.query_starts.tolist()), sequences.key_counts.tolist())
    for sequence, ((start, end), keys) in enumerate(lengths):
        if keys and end > start:
            yield sequence, slice(max(start, end - keys), end), keys


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None = None, sinks: Tensor | None = None
) -> Tensor:
    """Computes attention for the last len(q) tokens of one sequence. A sink is one more score, with a value of zero."""
    position = torch.arange(len(k), device=q.device)
    age = position[len(k) - len(q) :, None] - position
    mask = age >= 0 if window is None else (age >= 0) & (age < window)
    if sinks is not None:
        hidden = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([hidden, sinks.to(q.dtype)[:, None, None].expand(-1, len(q), 1)], 2)[None]
        k, v = (torch.cat([x, torch.zeros_like(x[:1])]) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def attention(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor | None = None,
    window: int | None = None, sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """Writes causal attention over flat [tokens, heads, size] to `out`. `lse` is not used."""
    out.zero_()
    for sequence, queries, count in spans(sequences):
        keys, values = (x.narrow(0, int(sequences.keys[sequence]), count) for x in (k, v))
        out[queries] = attend(q[queries].double(), keys.double(), values.double(), scale, window, sinks).float()


def read_pages(x: Tensor, scales: Tensor | None, pages: Tensor, first: int, end: int) -> Tensor:
    """Gathers the cached tokens `first` to `end` (exclusive) from a sequence's pages, dequantizing an 8-bit cache."""
    pages, skipped = pages[first // x.shape[1] : -(-end // x.shape[1])], first % x.shape[1]
    rows = x[pages] if scales is None else kv_cache.dequantize(kv_cache.unpack(x[pages]), scales[pages])
    return rows.flatten(0, 1)[skipped : skipped + end - first]


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KvCache, slots: Tensor, sequences: Sequences,
    scale: float, out: Tensor, rotation: Rotation | None, window: int | None = None, sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """Applies any `rotation`, writes k and v to their cache slots, and attends to the cache into `out`."""
    q = rotate_into_cache(q, k, v, cache, slots, rotation)
    out.zero_()
    for sequence, queries, count in spans(sequences):
        first = 0 if window is None else max(0, count - (queries.stop - queries.start) - window + 1)
        keys, values = (read_pages(x, s, sequences.keys[sequence], first, count) for x, s in zip(cache[:2], cache[2:]))
        out[queries] = attend(q[queries].double(), keys.double(), values.double(), scale, window, sinks).float()


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, out: Tensor, lse: Tensor,
    window: int | None = None, sinks: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Gradients of q, k, v and any sinks, for sequences whose keys are their queries' own tokens."""
    grads = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    shared = [] if sinks is None else [sinks.detach().float().requires_grad_()]
    totals = [torch.zeros_like(x) for x in shared]
    for _, tokens, _ in spans(sequences):
        with torch.enable_grad():
            inputs = [x[tokens].detach().float().requires_grad_() for x in (q, k, v)]
            result = attend(inputs[0], inputs[1], inputs[2], scale, window, *shared)
            parts = torch.autograd.grad(result, inputs + shared, grad[tokens].float())
        for whole, part in zip(grads, parts):
            whole[tokens] = part
        totals = [total + part for total, part in zip(totals, parts[3:])]
    return *grads, *totals


def rotate_into_cache(
    q: Tensor, k: Tensor, v: Tensor, cache: KvCache, slots: Tensor, rotation: Rotation | None
) -> Tensor:
    """Writes the rotated keys and the values to their slots, and returns the rotated queries. Slot -1 marks padding."""
    if rotation is not None:
        q, k = (
            rope(x if weight is None else rms_norm(x, weight, rotation.eps), rotation.cos, rotation.sin)
            for x, weight in ((q, rotation.q_norm), (k, rotation.k_norm))
        )
    live, page = (slots >= 0).nonzero().flatten(), cache.keys.shape[1]
    where = slots[live] // page, slots[live] % page
    if cache.key_scales is None or cache.value_scales is None:
        cache.keys[where], cache.values[where] = k[live], v[live]
        return q
    key_codes, cache.key_scales[where] = kv_cache.quantize(kv_cache.hadamard(k[live]))
    value_codes, cache.value_scales[where] = kv_cache.quantize(v[live])
    cache.keys[where], cache.values[where] = kv_cache.pack(key_codes), kv_cache.pack(value_codes)
    return as_cached(q, rotate=True, to_codes=False)


def _normalizer(x: Tensor) -> tuple[Tensor, Tensor]:
    """The largest of a row's FP32 logits, and the log of the softmax's sum, which is taken in fixed point."""
    top, unit = x.amax(-1, keepdim=True), float(1 << 43)
    total = ((x - top).double().exp_().float() * unit).long().sum(-1, keepdim=True)
    return top, (total.double() / unit).log().float()


def log_softmax(logits: Tensor) -> Tensor:
    """Returns FP32 log-probabilities. The softmax's sum is taken in fixed point, so its order does not matter."""
    top, log_total = _normalizer(logits.float())
    return logits.float() - top - log_total


def score(logits: Tensor, labels: Tensor, temperature: float, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """The labels' log-probabilities, the entropies and the log-sum-exps of logits[:, :limit] / temperature."""
    step, parts = max(1, _CHUNK // limit), []
    for rows, label in zip(logits.split(step), labels[:, None].split(step)):
        x = rows[:, :limit].float() / rows.new_full((1, 1), temperature, dtype=torch.float32)
        top, log_total = _normalizer(x)
        logprobs = x - top - log_total
        chosen = logprobs.gather(-1, label.clamp(0, limit - 1)).masked_fill((label < 0) | (label >= limit), -torch.inf)
        parts.append((chosen[:, 0], -(logprobs.exp() * logprobs).sum(-1), (top + log_total)[:, 0]))
    logprob, entropy, lse = (torch.cat(part) for part in zip(*parts))
    return logprob, entropy, lse


def score_backward(
    d_logprob: Tensor, d_entropy: Tensor, logits: Tensor, labels: Tensor, entropy: Tensor, lse: Tensor,
    temperature: float, limit: int,
) -> Tensor:  # fmt: skip
    """Returns the BF16 gradient of `score`'s logits, which is zero for ids from `limit` on."""
    logprobs = logits[:, :limit].float() / temperature - lse[:, None]
    chosen, p = labels[:, None] == torch.arange(limit, device=labels.device), logprobs.exp()
    grad = d_logprob[:, None] * (chosen.float() - p) - d_entropy[:, None] * p * (logprobs + entropy[:, None])
    return torch.nn.functional.pad((grad / temperature).bfloat16(), (0, logits.shape[1] - limit))
