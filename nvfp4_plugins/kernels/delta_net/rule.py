"""The delta rule's forward kernels. To match them, `step` must round and sum exactly as `invert` and `scan` do."""

import triton
import triton.language as tl

from ..overlap import prefetch
from .chunks import (
    CHUNK,
    Batch,
    fades,
    first_position,
    head_page,
    new_gates,
    new_rows,
    page_of,
    rows,
    running_decays,
    span,
)
from .convolution import last_inputs

_BAND = tl.constexpr(16)
"""The inverse is computed in bands of this many rows."""


@triton.jit
def head_columns(
    QKV: tl.tensor, origin: tl.tensor, head: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns pointers to a head's query, key and value at the sequence's position 0. `origin` comes from `span`."""
    FIRST = QKV + origin * ((2 * KEY_HEADS + HEADS) * D)
    Q = FIRST + head // (HEADS // KEY_HEADS) * D
    return Q, Q + KEY_HEADS * D, FIRST + (2 * KEY_HEADS + head) * D


@triton.jit
def _next_state(state: tl.tensor, k: tl.tensor, decay: tl.tensor, values: tl.tensor) -> tl.tensor:
    last = tl.min(decay, 0)
    faded = (k.to(tl.float32) * tl.exp(last - decay)[:, None]).to(tl.bfloat16)
    return tl.dot(tl.trans(faded), values, state * tl.exp(last))


@triton.jit
def invert(
    QKV: tl.tensor, DECAYS: tl.tensor, STRENGTHS: tl.tensor, INVERSE: tl.tensor, batch: Batch,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, CACHED: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a tile's rows of the inverse to INVERSE, BF16 [tokens, HEADS, CHUNK], by forward substitution.

    With A as the strictly lower matrix, row i is e_i - A[i] @ the rows above it. The rows of earlier bands are summed
    first, and then those of its own band.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    head, column, row = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, _BAND)
    sequence = tl.load(batch.OWNERS + tl.program_id(0))
    origin, past, count = span(batch, sequence)
    first = first_position(batch, sequence, tl.program_id(0), count)
    if first >= count:
        return
    page, _writable = page_of(batch, sequence)
    _state, OLD_DECAYS, OLD_KEYS, _residuals, OLD_INVERSE = head_page(batch, page, head, D)
    _q, K, _v = head_columns(QKV, origin, head, KEY_HEADS, HEADS, D)
    gates, at = origin * HEADS + head, first + column
    OWN = INVERSE + gates * CHUNK
    keys = rows(K, CHANNELS, OLD_KEYS, at, past, count, D, CACHED)
    decays = running_decays(DECAYS + gates, HEADS, OLD_DECAYS, at, past, count, CACHED)
    for start in range(tl.maximum(first, past // _BAND * _BAND), tl.minimum(first + CHUNK, count), _BAND):
        band = start + row
        diagonal = band[:, None] == at[None, :]
        k = rows(K, CHANNELS, OLD_KEYS, band, past, count, D, CACHED)
        decay = tl.sum(tl.where(diagonal, decays[None, :], 0.0), 1)
        strength = new_gates(STRENGTHS + gates, HEADS, band, past, count)[:, None]
        far = tl.dot(k, tl.trans(keys)) * fades(decay[:, None], decays[None, :], at[None, :] < start) * strength
        near = tl.dot(k, tl.trans(k)) * fades(decay[:, None], decay[None, :], row[None, :] < row[:, None]) * strength
        above = tl.dot(far.to(tl.bfloat16), rows(OWN, HEADS * CHUNK, OLD_INVERSE, at, past, start, CHUNK, CACHED))
        inverse = rows(OWN, HEADS * CHUNK, OLD_INVERSE, band, past, past, CHUNK, CACHED)
        new = ((band >= past) & (band < count))[:, None]
        # Each iteration makes one more row final.
        for _round in range(tl.maximum(start, past), tl.minimum(start + _BAND, count)):
            total = tl.dot(near.to(tl.bfloat16), inverse, above)
            inverse = tl.where(new, (diagonal.to(tl.float32) - total).to(tl.bfloat16), inverse)
        tl.store(OWN + band[:, None].to(tl.int64) * (HEADS * CHUNK) + column[None, :], inverse, new)
        tl.debug_barrier()


@triton.jit
def scan(
    QKV: tl.tensor, DECAYS: tl.tensor, STRENGTHS: tl.tensor, INVERSE: tl.tensor, OUT: tl.tensor, STATES: tl.tensor,
    batch: Batch, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, CACHED: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """Computes BV of a head's output channels, chunk by chunk, into OUT, BF16 [tokens, HEADS, D].

    Given STATES, it writes each tile's starting state there, and writes `values` to OUT instead of the outputs.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    sequence, head, row = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    origin, past, count = span(batch, sequence)
    if past >= count:
        return
    page, writable = page_of(batch, sequence)
    STATE, OLD_DECAYS, OLD_KEYS, RESIDUALS, OLD_INVERSE = head_page(batch, page, head, D)
    Q, K, V = head_columns(QKV, origin, head, KEY_HEADS, HEADS, D)
    gates, own = origin * HEADS + head, tl.program_id(2) * BV + tl.arange(0, BV)[None, :]
    in_state, in_chunk = tl.arange(0, D)[:, None] * D + own, row[:, None] * D + own
    state = tl.load(STATE + in_state, past >= CHUNK, 0.0) if CACHED else tl.zeros((D, BV), tl.float32)
    for first in range(past // CHUNK * CHUNK, count, CHUNK):
        at, narrow = first + row, state.to(tl.bfloat16)
        new = ((at >= past) & (at < count))[:, None]
        k = rows(K, CHANNELS, OLD_KEYS, at, past, count, D, CACHED)
        v = new_rows(V + tl.program_id(2) * BV, CHANNELS, at, past, count, BV).to(tl.float32)
        inverse = rows(INVERSE + gates * CHUNK, HEADS * CHUNK, OLD_INVERSE, at, past, count, CHUNK, CACHED)
        decay = running_decays(DECAYS + gates, HEADS, OLD_DECAYS, at, past, count, CACHED)
        strength, left = new_gates(STRENGTHS + gates, HEADS, at, past, count)[:, None], tl.exp(decay)[:, None]
        residuals = (strength * (v - left * tl.dot(k, narrow))).to(tl.bfloat16)
        if CACHED:
            old = at[:, None] < past
            residuals = tl.where(old, tl.load(RESIDUALS + in_chunk, old, 0.0), residuals)
        values = tl.dot(inverse, residuals).to(tl.bfloat16)
        target = OUT + (gates + at[:, None].to(tl.int64) * HEADS) * D + own
        if STATES is None:
            q = new_rows(Q, CHANNELS, at, past, count, D)
            scores = tl.dot(q, tl.trans(k)) * fades(decay[:, None], decay[None, :], row[None, :] <= row[:, None])
            tl.store(target, tl.dot(scores.to(tl.bfloat16), values, left * tl.dot(q, narrow)).to(tl.bfloat16), new)
        else:
            tile = (first - first_position(batch, sequence, 0, count)) // CHUNK
            tl.store(STATES + (tile.to(tl.int64) * HEADS + head) * (D * D) + in_state, narrow)
            tl.store(target, values, new)
        following = _next_state(state, k, decay, values)
        if CACHED:
            unfinished = first + CHUNK > count
            tl.store(RESIDUALS + in_chunk, residuals, new & (unfinished & writable))
            following = tl.where(unfinished, state, following)
        state = following
    if CACHED:
        tl.store(STATE + in_state, state, writable & (count // CHUNK > past // CHUNK))


@triton.jit
def keep(
    X: tl.tensor, QKV: tl.tensor, DECAYS: tl.tensor, INVERSE: tl.tensor, batch: Batch,
    X_STEP: tl.constexpr, TAPS: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Caches the convolution's last inputs, and the unfinished chunk's decays, keys and inverse.

    This is a separate kernel because several programs of the earlier kernels read those parts of the cache.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    sequence, part, row, d = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, D)
    origin, past, count = span(batch, sequence)
    page, writable = page_of(batch, sequence)
    for back in tl.static_range(TAPS):
        source = count - 1 - back
        if writable & (source >= past):
            x = tl.load(X + (origin + source) * X_STEP + part * D + d)
            tl.store(last_inputs(batch, page, HEADS, D) + source % TAPS * CHANNELS + part * D + d, x)
    if writable & (part < HEADS):
        _state, OLD_DECAYS, OLD_KEYS, _residuals, OLD_INVERSE = head_page(batch, page, part, D)
        _q, K, _v = head_columns(QKV, origin, part, KEY_HEADS, HEADS, D)
        gates, at = origin * HEADS + part, count // CHUNK * CHUNK + row
        new = (at >= past) & (at < count)
        inverse = new_rows(INVERSE + gates * CHUNK, HEADS * CHUNK, at, past, count, CHUNK)
        tl.store(OLD_DECAYS + row, new_gates(DECAYS + gates, HEADS, at, past, count), new)
        tl.store(OLD_KEYS + row[:, None] * D + d[None, :], new_rows(K, CHANNELS, at, past, count, D), new[:, None])
        tl.store(OLD_INVERSE + row[:, None] * CHUNK + row[None, :], inverse, new[:, None])


@triton.jit
def step(
    QKV: tl.tensor, DECAYS: tl.tensor, STRENGTHS: tl.tensor, OUT: tl.tensor, batch: Batch,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, BV: tl.constexpr, PREFETCH: tl.constexpr,
) -> None:  # fmt: skip
    """Decodes one token of one head: it computes one more row of the chunk, writes OUT and updates the cache.

    Tensor cores need at least 16 rows, so the token's row is repeated 16 times.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    sequence, head, row, d = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, D)
    origin, past, count = span(batch, sequence)
    page, writable = page_of(batch, sequence)
    if past >= count:
        return
    STATE, OLD_DECAYS, OLD_KEYS, RESIDUALS, OLD_INVERSE = head_page(batch, page, head, D)
    Q, K, V = head_columns(QKV, origin, head, KEY_HEADS, HEADS, D)
    gates, index, copies = origin * HEADS + head, past % CHUNK, past + tl.zeros((16,), tl.int32)
    if PREFETCH:  # the loop below would otherwise wait for memory in each of its rounds
        prefetch(STATE, tl.where(past >= CHUNK, 4 * D * D, 0))
        prefetch(RESIDUALS, 2 * D * index)
    at, column, token = past - index + row, row[None, :], gates + past.to(tl.int64) * HEADS
    old, this = row[:, None] < index, row[:, None] == index
    q, k = new_rows(Q, CHANNELS, copies, past, count, D), new_rows(K, CHANNELS, copies, past, count, D)
    keys = rows(K, CHANNELS, OLD_KEYS, at, past, count, D, True)
    inverse = tl.load(OLD_INVERSE + row[:, None] * CHUNK + column, old, 0.0)
    decays = running_decays(DECAYS + gates, HEADS, OLD_DECAYS, at, past, count, True)
    decay, strength = tl.min(decays, 0), tl.load(STRENGTHS + token)
    left = tl.exp(decay)

    weights = tl.dot(k, tl.trans(keys)) * fades(decay, decays[None, :], column < index) * strength
    far = column < index // _BAND * _BAND
    above = tl.dot(tl.where(far, weights, 0.0).to(tl.bfloat16), inverse)
    total = tl.dot(tl.where(far, 0.0, weights).to(tl.bfloat16), inverse, above)
    own_row = tl.max((column == index).to(tl.float32) - total, 0).to(tl.bfloat16)
    inverse = tl.where(this, own_row[None, :], inverse)
    scores = (tl.dot(q, tl.trans(keys)) * fades(decay, decays[None, :], column <= index)).to(tl.bfloat16)
    tl.store(OLD_INVERSE + index * CHUNK + row, own_row, writable)
    tl.store(OLD_KEYS + index * D + d, tl.load(K + past.to(tl.int64) * CHANNELS + d), writable)
    tl.store(OLD_DECAYS + index, tl.load(DECAYS + token), writable)

    for first in range(0, D, BV):
        own = first + tl.arange(0, BV)
        in_state = d[:, None] * D + own[None, :]
        state = tl.load(STATE + in_state, past >= CHUNK, 0.0)
        residuals = tl.load(RESIDUALS + row[:, None] * D + own[None, :], old, 0.0)
        narrow, v = state.to(tl.bfloat16), tl.load(V + past.to(tl.int64) * CHANNELS + own).to(tl.float32)
        residual = tl.max(strength * (v[None, :] - left * tl.dot(k, narrow)), 0).to(tl.bfloat16)
        values = tl.dot(inverse, tl.where(this, residual[None, :], residuals)).to(tl.bfloat16)
        out = tl.dot(scores, values, left * tl.dot(q, narrow))
        tl.store(OUT + token * D + own, tl.max(out, 0).to(tl.bfloat16))
        tl.store(RESIDUALS + index * D + own, residual, writable)
        if index == CHUNK - 1:
            tl.store(STATE + in_state, _next_state(state, keys, decays, values), writable)
