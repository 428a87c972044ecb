"""The delta net's backward pass, which need not be batch-invariant. It recomputes the chunks' states."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...operands import DeltaWeights
from ...reference.delta_net import gates as gates_of
from ...sequences import Sequences
from .chunks import CHUNK, Batch, batch_of, fades, first_position, new_gates, new_rows, running_decays, span
from .convolution import activation_backward, convolution_backward
from .forward import STATE_WRITER, Launches
from .gradients import tile_gradients
from .rule import head_columns


@triton.jit
def _scan_back(
    QKV: tl.tensor, DECAYS: tl.tensor, STRENGTHS: tl.tensor, INVERSE: tl.tensor, D_OUT: tl.tensor,
    D_HEADS: tl.tensor, D_STATES: tl.tensor, batch: Batch,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """Scans a sequence's tiles in reverse, and writes the gradients of v and of each tile's end state."""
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
        d_v = strength * tl.dot(tl.trans(inverse), d_values.to(tl.bfloat16))
        target = D_HEADS + (((origin + at[:, None]) * 3 + 2) * HEADS + head) * D + own
        tl.store(target, d_v.to(tl.bfloat16), at[:, None] < count)
        d_state = tl.dot(tl.trans(q), (left * d_out).to(tl.bfloat16), d_state * tl.exp(last))
        d_state = tl.dot(tl.trans(k), (-left * d_v).to(tl.bfloat16), d_state)


def backward(
    grad: Tensor, x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, size: int, sequences: Sequences
) -> tuple[Tensor, ...]:
    """Returns the gradients of x, a, b and the weights. See `reference.delta_net.backward`."""
    batch, (channels, taps) = batch_of(x, sequences, None), weights.taps.shape
    run, tiles = Launches(x, a.shape[1], size, batch, cached=False), len(batch.OWNERS)
    heads = run.convolve(a, b, weights)
    inverse, values, d_heads = run.invert(heads), torch.empty_like(grad), x.new_empty(len(x), 3, run.heads, size)
    states, d_states = (x.new_empty(tiles, run.heads, size, size) for _ in range(2))
    run.scan(heads, inverse, values, states)
    _scan_back[len(batch.COUNTS), run.heads, size // STATE_WRITER["BV"]](
        *heads, inverse, grad, d_heads, d_states, batch, *run.shape, **STATE_WRITER, num_stages=1
    )
    d_gates = tile_gradients(run, heads, values, grad, states, d_states, d_heads)

    d_mixed, d_x, d_taps = heads[0], x.new_zeros(x.shape), x.new_empty(tiles, taps, channels, dtype=torch.float32)
    activation_backward[tiles, run.parts](
        x, weights.taps, d_heads, d_mixed, d_taps, batch, x.stride(0), taps, *run.shape, num_warps=8
    )
    convolution_backward[tiles, run.parts](d_mixed, weights.taps, d_x, batch, taps, channels, size, num_warps=8)
    leaves = [part.detach().float().requires_grad_() for part in (a, b, weights.log_rates, weights.step_biases)]
    with torch.enable_grad():
        d_a, d_b, *rest = torch.autograd.grad(gates_of(*leaves), leaves, d_gates)
    return d_x, *(part.bfloat16() for part in (d_a, d_b, d_taps.sum(0).T.contiguous(), *rest))
