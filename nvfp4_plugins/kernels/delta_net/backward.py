"""The delta net's backward pass, which need not be invariant. It recomputes the chunks' states."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...operands import DeltaWeights
from ...reference.delta_net import gates as gates_of
from ...sequences import Sequences
from .chunks import CHUNK, Batch, batch_of, fades, first_position, new_gates, new_rows, running_decays, span
from .convolution import activation_backward, convolution_backward
from .forward import Launches
from .rule import head_columns


@triton.jit
def _scan_back(
    QKV: tl.tensor, DECAYS: tl.tensor, STRENGTHS: tl.tensor, INVERSE: tl.tensor, D_OUT: tl.tensor,
    D_RESIDUALS: tl.tensor, D_STATES: tl.tensor, batch: Batch,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of the residuals, and of the state after each tile."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    sequence, head, row = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    origin, past, count = span(batch, sequence)
    Q, K, _v = head_columns(QKV, origin, head, KEY_HEADS, HEADS, D)
    gates, own = origin * HEADS + head, tl.program_id(2) * BV + tl.arange(0, BV)[None, :]
    end, d_state = tl.load(batch.TILE_ENDS + sequence), tl.zeros((D, BV), tl.float32)
    for back in range((count + (CHUNK - 1)) // CHUNK):
        tile, narrow = end - 1 - back, d_state.to(tl.bfloat16)
        at = first_position(batch, sequence, tile, count) + row
        tl.store(D_STATES + (tile.to(tl.int64) * HEADS + head) * (D * D) + tl.arange(0, D)[:, None] * D + own, narrow)
        q, k = new_rows(Q, CHANNELS, at, past, count, D), new_rows(K, CHANNELS, at, past, count, D)
        d_out = new_rows(D_OUT + gates * D + tl.program_id(2) * BV, HEADS * D, at, past, count, BV)
        inverse = new_rows(INVERSE + gates * CHUNK, HEADS * CHUNK, at, past, count, CHUNK)
        decay = running_decays(DECAYS + gates, HEADS, DECAYS, at, past, count, False)
        strength, last = new_gates(STRENGTHS + gates, HEADS, at, past, count)[:, None], tl.min(decay, 0)
        left = tl.exp(decay)[:, None]
        scores = tl.dot(k, tl.trans(q)) * fades(decay[None, :], decay[:, None], row[:, None] <= row[None, :])
        d_values = tl.dot(scores.to(tl.bfloat16), d_out, tl.dot(k, narrow) * tl.exp(last - decay)[:, None])
        d_residuals = tl.dot(tl.trans(inverse), d_values.to(tl.bfloat16))
        target = D_RESIDUALS + (gates + at[:, None].to(tl.int64) * HEADS) * D + own
        tl.store(target, d_residuals.to(tl.bfloat16), at[:, None] < count)
        d_state = tl.dot(tl.trans(q), (left * d_out).to(tl.bfloat16), d_state * tl.exp(last))
        d_state = tl.dot(tl.trans(k), (-strength * left * d_residuals).to(tl.bfloat16), d_state)


@triton.jit
def _tile_gradients(
    QKV: tl.tensor, DECAYS: tl.tensor, STRENGTHS: tl.tensor, VALUES: tl.tensor, STATES: tl.tensor, D_OUT: tl.tensor,
    D_RESIDUALS: tl.tensor, D_STATES: tl.tensor, D_HEADS: tl.tensor, D_DECAYS: tl.tensor, D_STRENGTHS: tl.tensor,
    batch: Batch, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of one head's queries, keys, values and gates in a tile."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    tile, head, row, d = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, D)[None, :]
    sequence = tl.load(batch.OWNERS + tile)
    origin, past, count = span(batch, sequence)
    first = first_position(batch, sequence, tile, count)
    if first >= count:
        return
    Q, K, V = head_columns(QKV, origin, head, KEY_HEADS, HEADS, D)
    gates, at = origin * HEADS + head, first + row
    D_Q, live = D_HEADS + (origin + at)[:, None] * (3 * HEADS * D) + head * D, at[:, None] < count
    strength = new_gates(STRENGTHS + gates, HEADS, at, past, count)

    # Each of these is summed over the values' dimension.
    by_out, by_residuals = tl.zeros((CHUNK, D), tl.float32), tl.zeros((CHUNK, D), tl.float32)
    by_state, d_scores = tl.zeros((CHUNK, D), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    d_weights, d_strength, d_whole = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK,), tl.float32), 0.0
    for column in range(0, D, BV):
        own = column + tl.arange(0, BV)
        in_state = (tile.to(tl.int64) * HEADS + head) * (D * D) + d * D + own[:, None]
        state, d_state = tl.load(STATES + in_state), tl.load(D_STATES + in_state)
        values = new_rows(VALUES + gates * D + column, HEADS * D, at, past, count, BV)
        d_out = new_rows(D_OUT + gates * D + column, HEADS * D, at, past, count, BV)
        d_residuals = new_rows(D_RESIDUALS + gates * D + column, HEADS * D, at, past, count, BV)
        by_out = tl.dot(d_out, state, by_out)
        by_residuals = tl.dot(d_residuals, state, by_residuals)
        by_state = tl.dot(values, d_state, by_state)
        d_scores = tl.dot(d_out, tl.trans(values), d_scores)
        d_weights = tl.dot(d_residuals, tl.trans(values), d_weights)
        v = new_rows(V + column, CHANNELS, at, past, count, BV).to(tl.float32)
        d_strength += tl.sum(d_residuals.to(tl.float32) * v, 1)
        d_whole += tl.sum(state.to(tl.float32) * d_state.to(tl.float32))
        tl.store(D_Q + 2 * HEADS * D + own[None, :], (strength[:, None] * d_residuals).to(tl.bfloat16), live)

    q, k = new_rows(Q, CHANNELS, at, past, count, D), new_rows(K, CHANNELS, at, past, count, D)
    decay = running_decays(DECAYS + gates, HEADS, DECAYS, at, past, count, False)
    last, below = tl.min(decay, 0), row[None, :] < row[:, None]
    fade = fades(decay[:, None], decay[None, :], row[None, :] <= row[:, None])
    by_out *= tl.exp(decay)[:, None]
    by_residuals *= -tl.exp(decay)[:, None]
    by_state *= tl.exp(last - decay)[:, None]
    d_scores, d_weights = d_scores * fade, tl.where(below, -d_weights * fade, 0.0)
    of_keys, of_reads = d_weights * tl.dot(k, tl.trans(k)), tl.sum(by_residuals * k, 1)
    d_strength += of_reads + tl.sum(of_keys, 1)
    pairs = tl.where(below, d_scores * tl.dot(q, tl.trans(k)), 0.0) + strength[:, None] * of_keys
    of_writes = tl.sum(by_state * k, 1)
    d_running = tl.sum(by_out * q, 1) + strength * of_reads + tl.sum(pairs, 1) - tl.sum(pairs, 0)
    # A decay fades what this token and later ones read, the state as a whole, and what earlier tokens wrote.
    d_decay = tl.sum(tl.where(below, of_writes[None, :], d_running[None, :]), 1) + tl.exp(last) * d_whole
    tl.store(D_DECAYS + gates + at.to(tl.int64) * HEADS, d_decay, at < count)
    tl.store(D_STRENGTHS + gates + at.to(tl.int64) * HEADS, d_strength, at < count)

    narrow_scores, narrow_weights = d_scores.to(tl.bfloat16), (strength[:, None] * d_weights).to(tl.bfloat16)
    tl.store(D_Q + d, tl.dot(narrow_scores, k, by_out).to(tl.bfloat16), live)
    d_k = tl.dot(tl.trans(narrow_scores), q, by_state + strength[:, None] * by_residuals)
    d_k = tl.dot(tl.trans(narrow_weights), k, tl.dot(narrow_weights, k, d_k))
    tl.store(D_Q + HEADS * D + d, d_k.to(tl.bfloat16), live)


def backward(
    grad: Tensor, x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, size: int, sequences: Sequences
) -> tuple[Tensor, ...]:
    batch, (channels, taps) = batch_of(x, sequences, None), weights.taps.shape
    run, tiles = Launches(x, a.shape[1], size, batch, cached=False), len(batch.OWNERS)
    heads = run.convolve(a, b, weights)
    inverse, values, d_residuals = run.invert(heads), torch.empty_like(grad), torch.empty_like(grad)
    states, d_states = (x.new_empty(tiles, run.heads, size, size) for _ in range(2))
    run.scan(heads, inverse, values, states)
    _scan_back[len(batch.COUNTS), run.heads, size // run.columns](
        *heads, inverse, grad, d_residuals, d_states, batch, *run.shape, run.columns, num_stages=1
    )
    d_heads, d_gates = x.new_empty(len(x), 3, run.heads, size), [torch.zeros_like(gate) for gate in heads[1:]]
    _tile_gradients[tiles, run.heads](
        *heads, values, states, grad, d_residuals, d_states, d_heads, *d_gates, batch, *run.shape, run.columns,
        num_warps=8, num_stages=1,
    )  # fmt: skip

    d_mixed, d_x, d_taps = heads[0], x.new_zeros(x.shape), x.new_empty(tiles, taps, channels, dtype=torch.float32)
    activation_backward[tiles, run.parts](
        x, weights.taps, d_heads, d_mixed, d_taps, batch, x.stride(0), taps, *run.shape, num_warps=8
    )
    convolution_backward[tiles, run.parts](d_mixed, weights.taps, d_x, batch, taps, channels, size)
    leaves = [part.detach().float().requires_grad_() for part in (a, b, weights.log_rates, weights.step_biases)]
    with torch.enable_grad():
        d_a, d_b, *rest = torch.autograd.grad(gates_of(*leaves), leaves, d_gates)
    return d_x, *(part.bfloat16() for part in (d_a, d_b, d_taps.sum(0).T.contiguous(), *rest))
