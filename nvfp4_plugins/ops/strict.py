"""The batch-invariant operations that learner and sampler share under strict alignment.

Inputs are rounded to BF16. Only the forward passes are invariant; the backward passes use library kernels.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..errors import SettingError
from ..operands import KvCache, Rotation, SigmoidScores
from ..reference.strict import router_weights
from ..sequences import Sequences
from .backend import backend, on_device

MAX_VOCABULARY = 1 << 19
MAX_HEAD_SIZE = 256


def _run(name: str, first: Tensor, *rest: Any) -> Any:
    with on_device(first):
        return getattr(backend("strict", first.device), name)(first, *rest)


def _bf16(x: Tensor) -> Tensor:
    return x.bfloat16().contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _run("linear", x, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Most CPUs have no fast BF16 matmul.
        grad, x, weight = (t.float() if t.is_cpu else t.bfloat16() for t in (grad, *ctx.saved_tensors))
        needs = ctx.needs_input_grad
        d_x, d_weight = grad @ weight if needs[0] else None, grad.T @ x if needs[1] else None
        return d_x, d_weight, grad.sum(0) if needs[2] else None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Computes x @ weight.T + bias for x [..., K] and weight [N, K], in FP32, and rounds it to `dtype`."""
    run = _Linear.apply if torch.is_grad_enabled() else functools.partial(_run, "linear")  # autograd costs CPU time
    y = run(_bf16(x).view(-1, x.shape[-1]), _bf16(weight), None if bias is None else _bf16(bias), dtype)
    return y.view(*x.shape[:-1], len(weight))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _run("rms_norm", x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = (t.detach().bfloat16().requires_grad_() for t in ctx.saved_tensors)
        with torch.enable_grad():
            y = torch.nn.functional.rms_norm(x, weight.shape, weight, ctx.eps)
        return *torch.autograd.grad(y, (x, weight), grad), None


def rms_norm(x: Tensor, weight: Tensor, eps: float, fp32_weight: bool = False) -> Tensor:
    """Applies RMSNorm over the last dimension and returns BF16. With `fp32_weight`, the weight is not rounded first."""
    return _RmsNorm.apply(_bf16(x), weight if fp32_weight else _bf16(weight), eps)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _run("rope", x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _run("rope", grad.contiguous(), cos, -sin), None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to x [tokens, heads, size]. With cos and sin of [tokens, n], a head's first 2n values rotate."""
    return _Rope.apply(_bf16(x), _bf16(cos), _bf16(sin))


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, k: int, *rule: Any) -> tuple[Tensor, Tensor]:
        weights, index = _run("top_k", logits, k, *rule)
        ctx.save_for_backward(logits, index)
        ctx.rule = rule
        return weights, index

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        logits, index = ctx.saved_tensors
        logits = logits.detach().float().requires_grad_()
        with torch.enable_grad():
            weights = router_weights(logits, index, *ctx.rule)
        return *torch.autograd.grad(weights, logits, grad.float()), None, None, None


def top_k(logits: Tensor, k: int, renormalize: bool, sigmoid: SigmoidScores | None = None) -> tuple[Tensor, Tensor]:
    """Returns the routing weights (BF16) and expert ids, both [tokens, k], from logits of [tokens, experts].

    Experts are scored by a softmax unless `sigmoid` is given. A tie goes to the lower id.
    """
    return _TopK.apply(_bf16(logits) if sigmoid is None else logits.float().contiguous(), k, renormalize, sigmoid)


def gradient_dtype(keys: Tensor) -> torch.dtype:
    """FP32 keys get an FP32 gradient, so that ranks that share a KV head can add their parts before they round."""
    return torch.float32 if keys.dtype == torch.float32 else torch.bfloat16


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, known: Any,
        window: int | None, sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        ctx.dtype, k, v = gradient_dtype(k), _bf16(k), _bf16(v)
        out, lse = known or (torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32))
        if known is None:
            _run("attention", q, k, v, sequences, scale, out, lse, window, sinks)
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.arguments, ctx.window = (sequences, scale), window
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        if len(q) != len(k):
            raise NotImplementedError("strict attention has no gradient through cached keys: pass use_cache=False")
        k, v = k.to(ctx.dtype), v.to(ctx.dtype)
        grads = _run("attention_backward", grad.contiguous(), q, k, v, *ctx.arguments, out, lse, ctx.window, sinks)
        return *grads[:3], None, None, None, None, None if sinks is None else grads[3]


def _window_and_sinks(q: Tensor, window: int | None, sinks: Tensor | None) -> tuple[int | None, Tensor | None]:
    if window is not None and window < 1:
        raise SettingError(f"attention's window is {window}: it must hold at least the query's own token")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise SettingError(f"attention's sinks are {tuple(sinks.shape)}, not one for each of {q.shape[1]} heads")
    return window, None if sinks is None else _bf16(sinks)


def attention(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float,
    *, window: int | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Causal attention over flat tensors of [tokens, heads, size].

    With a `window`, a query sees that many keys, its own among them. `sinks` of [heads] join each softmax as one more
    score, which is not scaled and has no value.
    """
    return attention_and_lse(q, k, v, sequences, scale, window=window, sinks=sinks)[0]


def attention_and_lse(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float, known: tuple[Tensor, Tensor] | None = None,
    *, window: int | None = None, sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Runs `attention`, and also returns the FP32 log-sum-exps [heads, tokens] for the backward pass.

    Pass an earlier result for the same inputs as `known` to skip the forward computation.
    """
    return _Attention.apply(_bf16(q), k, v, sequences, scale, known, *_window_and_sinks(q, window, sinks))


class _AsCached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotate: bool, to_codes: bool) -> Tensor:
        ctx.rotate = rotate
        return _run("as_cached", x, rotate, to_codes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _run("as_cached", _bf16(grad), True, False) if ctx.rotate else grad, None, None


def through_int8_cache(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The heads [tokens, heads, size] as `paged_attention` sees them with an 8-bit cache.

    Gradients pass straight through the rounding.
    """
    run = _AsCached.apply
    return run(_bf16(q), True, False), run(_bf16(k), True, True), run(_bf16(v), False, True)


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KvCache, slots: Tensor, sequences: Sequences,
    scale: float, out: Tensor, rotation: Rotation | None = None,
    *, window: int | None = None, sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """Writes k and v to their slots in the cache, then attends to the cache and writes the result to `out`.

    q, k and v are BF16 [tokens, heads, size], and may be column ranges of one matrix. Slot -1 marks padding. Keys
    before the window of a sequence's first query are not read, so an engine may free their pages.
    """
    _run(
        "paged_attention", q, k, v, cache, slots, sequences, scale, out, rotation, *_window_and_sinks(q, window, sinks)
    )


def log_softmax(logits: Tensor) -> Tensor:
    """Returns the sampler's FP32 log-probabilities from masked, temperature-scaled logits of [rows, vocabulary]."""
    return _run("log_softmax", logits.contiguous())


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, temperature: float, limit: int) -> tuple[Tensor, Tensor]:
        logprob, entropy, lse = _run("score", logits, labels, temperature, limit)
        ctx.save_for_backward(logits, labels, entropy, lse)
        ctx.arguments = temperature, limit
        return logprob, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        d_logprob, d_entropy = (grad.contiguous() for grad in grads)
        return _run("score_backward", d_logprob, d_entropy, *ctx.saved_tensors, *ctx.arguments), None, None, None


def score(logits: Tensor, labels: Tensor, temperature: float = 1.0, limit: int | None = None) -> tuple[Tensor, Tensor]:
    """Returns the labels' log-probabilities and the entropies, both FP32 [tokens], from logits [tokens, vocabulary].

    This is the learner's side of `log_softmax`, and matches it bit for bit. Ids from `limit` on are masked, as a
    sampler masks the padding of a vocabulary.
    """
    limit = min(limit or logits.shape[1], logits.shape[1])
    return _Score.apply(_bf16(logits), labels.contiguous(), float(temperature), limit)
