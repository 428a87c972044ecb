"""The part of the delta net's backward pass that is independent across chunks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chunks import CHUNK, Batch, fades, first_position, new_gates, new_rows, running_decays, span
from .forward import Heads, Launches
from .rule import head_columns

SETTINGS = {"ROWS": 32, "num_warps": 4}
"""With fewer than 64 rows Triton does not use wgmma, with which its release 3.6 miscompiles such kernels."""


@triton.jit
def _within(own: tl.tensor, others: tl.tensor, fade: tl.tensor, onto: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Adds what passes between some of a chunk's tokens and all of them: (own @ others.T * fade) @ onto."""
    return tl.dot((tl.dot(own, tl.trans(others)) * fade).to(tl.bfloat16), onto, total)


@triton.jit
def _dots(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float32) * y.to(tl.float32), 1)


@triton.jit
def _row_gradients(
    QKV: tl.tensor, DECAYS: tl.tensor, STRENGTHS: tl.tensor, VALUES: tl.tensor, D_OUT: tl.tensor, STATES: tl.tensor,
    D_STATES: tl.tensor, D_HEADS: tl.tensor, D_STRENGTHS: tl.tensor, TERMS: tl.tensor, batch: Batch,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the gradients of ROWS queries, keys and strengths of one head in a tile, and `_sum_decays`'s TERMS.

    A pair of tokens is computed once for its reader and once for its writer. Both round it alike, so it cancels in the
    gradient of every decay that does not lie between the two.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    WIDTH: tl.constexpr = HEADS * D
    index = tl.program_id(0) // (CHUNK // ROWS)
    tile, head, d = index // HEADS, index % HEADS, tl.arange(0, D)
    sequence = tl.load(batch.OWNERS + tile)
    origin, past, count = span(batch, sequence)
    first = first_position(batch, sequence, tile, count)
    if first >= count:
        return
    row = tl.program_id(0) % (CHUNK // ROWS) * ROWS + tl.arange(0, ROWS)
    own, every, gates = first + row, first + tl.arange(0, CHUNK), origin * HEADS + head
    Q, K, V = head_columns(QKV, origin, head, KEY_HEADS, HEADS, D)
    VALUES, D_OUT, D_Q = VALUES + gates * D, D_OUT + gates * D, D_HEADS + origin * (3 * WIDTH) + head * D
    D_V, target = D_Q + 2 * WIDTH, D_Q + own[:, None].to(tl.int64) * (3 * WIDTH) + d[None, :]
    STATE, D_STATE = STATES + index.to(tl.int64) * (D * D), D_STATES + index.to(tl.int64) * (D * D)
    TERMS += index.to(tl.int64) * (3 * CHUNK) + row
    decays = running_decays(DECAYS + gates, HEADS, DECAYS, every, past, count, False)
    same, earlier = every[None, :] == own[:, None], every[None, :] < own[:, None]
    decay, last = tl.sum(tl.where(same, decays[None, :], 0.0), 1)[:, None], tl.min(decays, 0)
    share = row[:, None] * (D * D // CHUNK) + tl.arange(0, D * D // CHUNK)[None, :]
    tl.store(TERMS + 2 * CHUNK, tl.exp(last) * _dots(tl.load(STATE + share), tl.load(D_STATE + share)))

    # These tokens as readers: of the state, and of the chunk's earlier tokens.
    transposed = d[:, None] + d[None, :] * D
    state, fade = tl.load(STATE + transposed), fades(decay, decays[None, :], earlier)
    values, keys = new_rows(VALUES, WIDTH, every, past, count, D), new_rows(K, CHANNELS, every, past, count, D)
    d_out, d_v = new_rows(D_OUT, WIDTH, own, past, count, D), new_rows(D_V, 3 * WIDTH, own, past, count, D)
    d_q = _within(d_out, values, tl.where(same, 1.0, fade), keys, tl.exp(decay) * tl.dot(d_out, state))
    tl.store(target, d_q.to(tl.bfloat16), own[:, None] < count)
    d_running = _dots(d_q, new_rows(Q, CHANNELS, own, past, count, D))
    d_k = _within(d_v, values, -fade, keys, -tl.exp(decay) * tl.dot(d_v, state))
    k = new_rows(K, CHANNELS, own, past, count, D)
    of_reads = _dots(d_k, k)
    of_strength = of_reads + _dots(d_v, new_rows(V, CHANNELS, own, past, count, D))
    strength = tl.maximum(new_gates(STRENGTHS + gates, HEADS, own, past, count), 1e-37)
    tl.store(D_STRENGTHS + gates + own.to(tl.int64) * HEADS, of_strength / strength, own < count)

    # The same tokens as writers: for the chunk's later tokens, and for the next state.
    value, fade = new_rows(VALUES, WIDTH, own, past, count, D), fades(decays[None, :], decay, ~(earlier | same))
    written = tl.zeros((ROWS, D), tl.float32)
    written = _within(value, new_rows(D_V, 3 * WIDTH, every, past, count, D), -fade, keys, written)
    d_outs, queries = new_rows(D_OUT, WIDTH, every, past, count, D), new_rows(Q, CHANNELS, every, past, count, D)
    written = _within(value, d_outs, tl.where(same, 1.0, fade), queries, written)
    tl.store(TERMS, d_running + of_reads - _dots(written, k))
    d_k += written
    kept = tl.exp(last - decay) * tl.dot(value, tl.load(D_STATE + transposed))
    tl.store(TERMS + CHUNK, _dots(kept, k))
    tl.store(target + WIDTH, (d_k + kept).to(tl.bfloat16), own[:, None] < count)


@triton.jit
def _sum_decays(TERMS: tl.tensor, D_DECAYS: tl.tensor, batch: Batch, HEADS: tl.constexpr) -> None:
    """Sums TERMS, FP32 [tiles, HEADS, 3, CHUNK], to the gradient of a tile's log-decays, FP32 [tokens, HEADS].

    A token's decay scales what it and later tokens read, what earlier tokens keep in the state, and the old state.
    """
    tile, head, row = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    sequence = tl.load(batch.OWNERS + tile)
    origin, _past, count = span(batch, sequence)
    first = first_position(batch, sequence, tile, count)
    if first >= count:
        return
    TERMS += (tile.to(tl.int64) * HEADS + head) * (3 * CHUNK) + row
    read, kept, whole = tl.load(TERMS), tl.load(TERMS + CHUNK - 1, row > 0, 0.0), tl.load(TERMS + 2 * CHUNK)
    total = tl.cumsum(read, 0, reverse=True) + tl.cumsum(kept, 0) + tl.sum(whole, 0)
    tl.store(D_DECAYS + (origin + first + row) * HEADS + head, total, first + row < count)


def tile_gradients(
    run: Launches, heads: Heads, values: Tensor, grad: Tensor, states: Tensor, d_states: Tensor, d_heads: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the log-decays and of the strengths, both FP32 [tokens, heads].

    `d_heads`, BF16 [tokens, 3, heads, size], holds the gradient of v, and receives those of q and k before it. The
    `values` of the package's formulas and the outputs' `grad` are [tokens, heads, size]. `states` holds each tile's
    starting state and `d_states` the gradient of its end state, both [tiles, heads, size, size].
    """
    tiles, d_decays, d_strengths = len(states), torch.zeros_like(heads[1]), torch.zeros_like(heads[2])
    terms = d_decays.new_empty(tiles, run.heads, 3, CHUNK.value)
    _row_gradients[(tiles * run.heads * (CHUNK.value // SETTINGS["ROWS"]),)](
        *heads, values, grad, states, d_states, d_heads, d_strengths, terms, run.batch, *run.shape, **SETTINGS
    )
    _sum_decays[tiles, run.heads](terms, d_decays, run.batch, run.heads, num_warps=1)
    return d_decays, d_strengths
