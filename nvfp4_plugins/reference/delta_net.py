"""The gated delta net with its convolution, as the recurrence that defines it.

Sums are taken in FP64, and the state is rounded to FP32 after every token, so the result does not depend on how a
sequence is split. Like the kernels, the cache keeps the state at a chunk's start, so the same tokens can be taken back.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..operands import DELTA_CHUNK, DeltaCache, DeltaWeights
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
    """Runs FP64 inputs from a chunk's start. Returns the outputs, and the state after the last whole chunk.

    The state is FP32 [heads, key, value].
    """
    decays, strengths = gates(a, b, weights.log_rates, weights.step_biases)
    tokens = *_heads(x, weights.taps, *state.shape[:2]), decays.exp()[..., None], strengths[..., None]
    outputs, kept = [], state
    for q, k, v, decay, strength in zip(*(part.float().double()[:, :, None] for part in tokens)):
        faded = state * decay
        state = (faded + k.mT * (strength * (v - k @ faded))).float()
        outputs.append((q @ state.double())[:, 0])
        kept = kept if len(outputs) % DELTA_CHUNK else state
    return torch.stack(outputs).float(), kept


def _parts(page: Tensor, heads: int, size: int, queries: int, others: int, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views a page as the state, the chunk's inputs other than those of the queries, and the queries' last inputs.

    The chunk's rows begin `taps - 1` tokens before it. Of the last inputs, position p is in row p % taps.
    """
    rows = taps - 1 + DELTA_CHUNK
    sizes = [2 * heads * size * size, rows * others, taps * queries]
    state, chunk, last = page[: sum(sizes)].split(sizes)
    return state.view(torch.float32).view(heads, size, size), chunk.view(rows, others), last.view(taps, queries)


def forward(
    x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, size: int, sequences: Sequences, cache: DeltaCache | None
) -> Tensor:
    """Returns the outputs [tokens, heads, size], and updates each sequence's state in `cache` if there is one."""
    heads, (channels, taps) = a.shape[1], weights.taps.shape
    out, wide = x.new_zeros(len(x), heads, size), DeltaWeights(*(weight.double() for weight in weights))
    joined, lead, queries = torch.cat([x, a, b], 1), taps - 1, (channels - heads * size) // 2
    for sequence, tokens, count in spans(sequences):
        page = cache.pages[int(cache.slots[sequence])] if cache is not None and cache.slots[sequence] >= 0 else None
        past = 0 if page is None else count - (tokens.stop - tokens.start)
        repeated, state = past % DELTA_CHUNK, x.new_zeros(heads, size, size, dtype=torch.float32)
        inputs = functional.pad(joined[tokens], (0, 0, lead + repeated, 0))
        if page is not None:
            kept, chunk, last = _parts(page, heads, size, queries, joined.shape[1] - queries, taps)
        if past:
            # The chunk's earlier tokens run again. Their outputs are dropped, so they need no queries.
            state, inputs[: lead + repeated, queries:] = kept, chunk[: lead + repeated]
            inputs[repeated : lead + repeated, :queries] = last.roll(-past, 0)[1:]
        x_own, a_own, b_own = inputs.double().split([channels, heads, heads], 1)
        outputs, state = _run(x_own, a_own[lead:], b_own[lead:], wide, state)
        out[tokens] = outputs[repeated:]
        if page is not None:
            unfinished = inputs[len(inputs) - lead - count % DELTA_CHUNK :, queries:]
            kept[:], chunk[: len(unfinished)], last[:] = state, unfinished, inputs[-taps:, :queries].roll(count, 0)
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
