"""The gated delta net with its convolution, as the recurrence that defines it.

Sums are taken in FP64, and the state is rounded to FP32 after every token, so the result does not depend on how a
sequence is split.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..operands import DeltaCache, DeltaWeights
from ..sequences import Sequences
from .strict import spans


def gates(a: Tensor, b: Tensor, log_rates: Tensor, step_biases: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of each token's decay, and the strength of its write. Both are [tokens, heads]."""
    return -log_rates.exp() * functional.softplus(a + step_biases), b.sigmoid()


def _heads(x: Tensor, taps: Tensor, heads: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v as [tokens, heads, size]. `x` starts with the earlier inputs that the convolution needs."""
    mixed = (x.unfold(0, taps.shape[1], 1) * taps).sum(-1)
    y = functional.silu(mixed).unflatten(1, (-1, size))
    directions = y[:, :-heads] * (y[:, :-heads].square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = (part.repeat_interleave(heads // part.shape[1], 1) for part in directions.chunk(2, 1))
    return q * size**-0.5, k, y[:, -heads:]


def _run(x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, state: Tensor) -> tuple[Tensor, Tensor]:
    """One sequence's outputs and last state, from FP64 inputs. The state is FP32 [heads, key, value]."""
    decays, strengths = gates(a, b, weights.log_rates, weights.step_biases)
    tokens = *_heads(x, weights.taps, *state.shape[:2]), decays.exp()[..., None], strengths[..., None]
    outputs = []
    for q, k, v, decay, strength in zip(*(part.float().double()[:, :, None] for part in tokens)):
        faded = state * decay
        state = (faded + k.mT * (strength * (v - k @ faded))).float()
        outputs.append((q @ state.double())[:, 0])
    return torch.stack(outputs).float(), state


def forward(
    x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, size: int, sequences: Sequences, cache: DeltaCache | None
) -> Tensor:
    """Returns the outputs [tokens, heads, size], and updates each sequence's state in `cache` if there is one."""
    heads, (channels, taps) = a.shape[1], weights.taps.shape
    out, wide = x.new_zeros(len(x), heads, size), DeltaWeights(*(weight.double() for weight in weights))
    for sequence, tokens, count in spans(sequences):
        state, earlier = x.new_zeros(heads, size, size, dtype=torch.float32), x.new_zeros(taps - 1, channels)
        if cache is not None and cache.slots[sequence] >= 0:
            page = cache.pages[int(cache.slots[sequence])]
            kept = page[: 2 * state.numel()].view(torch.float32).view_as(state), page[-taps * channels : -channels]
            if count > tokens.stop - tokens.start:
                state, earlier = kept[0], kept[1].view_as(earlier)
        else:
            kept = state.clone(), earlier.flatten().clone()
        inputs = torch.cat([earlier, x[tokens]])
        out[tokens], state = _run(inputs.double(), a[tokens].double(), b[tokens].double(), wide, state)
        kept[0].copy_(state)
        kept[1].copy_(inputs[len(inputs) - len(earlier) :].flatten())
    return out


def backward(
    grad: Tensor, x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, size: int, sequences: Sequences
) -> tuple[Tensor, ...]:
    """The gradients of x, a, b and the weights, for sequences that start in this batch."""
    x, a, b, *rest = leaves = [part.detach().double().requires_grad_() for part in (x, a, b, *weights)]
    empty = x.new_zeros(a.shape[1], size, size, dtype=torch.float32)
    with torch.enable_grad():
        total = x.new_zeros(())
        for _, tokens, _ in spans(sequences):
            inputs = functional.pad(x[tokens], (0, 0, weights.taps.shape[1] - 1, 0))
            total = total + (_run(inputs, a[tokens], b[tokens], DeltaWeights(*rest), empty)[0] * grad[tokens]).sum()
    return tuple(part.bfloat16() for part in torch.autograd.grad(total, leaves))
