"""Turns a delta net's projections into its queries, keys, values and gates, and computes the gradients of that."""

import triton
import triton.language as tl

from ..rowwise import inverse_rms, to_bf16
from .chunks import CHUNK, Batch, first_position, head_page_size, new_rows, page_of, span


@triton.jit
def last_inputs(batch: Batch, page: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """Returns a pointer to the convolution's cached inputs, [taps, channels]. Position p is in row p % taps."""
    return batch.PAGES + page * batch.page_step + HEADS * head_page_size(D)


@triton.jit
def _convolved(
    X: tl.tensor, X_STEP: tl.constexpr, OLD: tl.tensor, W: tl.tensor, at: tl.tensor, past: tl.tensor, count: tl.tensor,
    CHANNELS: tl.constexpr, D: tl.constexpr, TAPS: tl.constexpr, CACHED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    d = tl.arange(0, D)[None, :]
    total = tl.zeros((at.shape[0], D), tl.float32)
    for tap in tl.static_range(TAPS):
        source = at - (TAPS - 1 - tap)
        x = new_rows(X, X_STEP, source, past, count, D)
        if CACHED:
            old = ((source >= 0) & (source < past) & (at >= past))[:, None]
            x = tl.where(old, tl.load(OLD + (source % TAPS)[:, None] * CHANNELS + d, old, 0.0), x)
        total += x.to(tl.float32) * tl.load(W + d * TAPS + tap).to(tl.float32)
    return total


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    power = tl.exp(x)
    return tl.where(x > 20.0, x, tl.where(x < -8.0, power, tl.log(1.0 + power)))


@triton.jit
def convolve(
    X: tl.tensor, A: tl.tensor, B: tl.tensor, W: tl.tensor, LOG_RATES: tl.tensor, STEP_BIASES: tl.tensor,
    QKV: tl.tensor, DECAYS: tl.tensor, STRENGTHS: tl.tensor, batch: Batch,
    X_STEP: tl.constexpr, A_STEP: tl.constexpr, B_STEP: tl.constexpr, TAPS: tl.constexpr, DECODE: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, CACHED: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one head's channels of a tile: the convolution, SiLU, and the L2 norm of queries and keys.

    It writes QKV, BF16 [tokens, channels], and DECAYS and STRENGTHS, FP32 [tokens, HEADS]. With DECODE, a program
    handles a sequence's single token instead of a tile, and also stores that token's input in the cache.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    part, d = tl.program_id(1), tl.arange(0, D)[None, :]
    sequence = tl.program_id(0) if DECODE else tl.load(batch.OWNERS + tl.program_id(0))
    origin, past, count = span(batch, sequence)
    first = past if DECODE else first_position(batch, sequence, tl.program_id(0), count)
    if first >= count:
        return
    at = first + tl.arange(0, 1 if DECODE else CHUNK)
    page, writable = page_of(batch, sequence)
    OLD, INPUTS = last_inputs(batch, page, HEADS, D) + part * D, X + origin * X_STEP + part * D
    mixed = _convolved(INPUTS, X_STEP, OLD, W + part * D * TAPS, at, past, count, CHANNELS, D, TAPS, CACHED)
    y, token, new = to_bf16(mixed * _sigmoid(mixed)), origin + at, (at >= past) & (at < count)
    if part < 2 * KEY_HEADS:
        y *= inverse_rms(y, D, 1e-6 / D) * tl.where(part < KEY_HEADS, 1.0 / D, D**-0.5)
    else:
        head = part - 2 * KEY_HEADS
        a = tl.load(A + token * A_STEP + head, new, 0.0).to(tl.float32) + tl.load(STEP_BIASES + head).to(tl.float32)
        b = tl.load(B + token * B_STEP + head, new, 0.0).to(tl.float32)
        tl.store(DECAYS + token * HEADS + head, -tl.exp(tl.load(LOG_RATES + head).to(tl.float32)) * _softplus(a), new)
        tl.store(STRENGTHS + token * HEADS + head, _sigmoid(b), new)
    tl.store(QKV + token[:, None] * CHANNELS + part * D + d, y.to(tl.bfloat16), new[:, None])
    if DECODE:
        tl.store(OLD + (at % TAPS)[:, None] * CHANNELS + d, new_rows(INPUTS, X_STEP, at, past, count, D), writable)


@triton.jit
def activation_backward(
    X: tl.tensor, W: tl.tensor, D_HEADS: tl.tensor, D_MIXED: tl.tensor, D_W: tl.tensor, batch: Batch,
    X_STEP: tl.constexpr, TAPS: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Backpropagates through the L2 norm and SiLU to the convolution's output, D_MIXED [tokens, channels].

    D_HEADS is [tokens, 3, heads, size], with the gradients of each head's query, key and value. D_W receives each
    tile's share of the taps' gradient, as FP32 [tiles, taps, channels].
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    tile, part, d = tl.program_id(0), tl.program_id(1), tl.arange(0, D)
    sequence = tl.load(batch.OWNERS + tile)
    origin, past, count = span(batch, sequence)
    at = first_position(batch, sequence, tile, count) + tl.arange(0, CHUNK)
    INPUTS, GRADS = X + origin * X_STEP + part * D, D_HEADS + origin * (3 * HEADS * D)
    mixed = _convolved(INPUTS, X_STEP, X, W + part * D * TAPS, at, past, count, CHANNELS, D, TAPS, False)
    gate = _sigmoid(mixed)
    if part < 2 * KEY_HEADS:
        grad = tl.zeros((CHUNK, D), tl.float32)
        for member in tl.static_range(GROUP):
            grad += new_rows(GRADS + (part * GROUP + member) * D, 3 * HEADS * D, at, past, count, D).to(tl.float32)
        y = mixed * gate
        factor = tl.rsqrt(tl.sum(y * y, 1) + 1e-6)[:, None]
        grad = (grad - y * factor * factor * tl.sum(grad * y, 1)[:, None]) * factor
        grad *= tl.where(part < KEY_HEADS, D**-0.5, 1.0)
    else:
        grad = new_rows(GRADS + (part + 2 * (HEADS - KEY_HEADS)) * D, 3 * HEADS * D, at, past, count, D).to(tl.float32)
    grad *= gate * (1.0 + mixed * (1.0 - gate))
    target = D_MIXED + (origin + at)[:, None] * CHANNELS + part * D + d[None, :]
    tl.store(target, grad.to(tl.bfloat16), at[:, None] < count)
    for tap in tl.static_range(TAPS):
        x = new_rows(INPUTS, X_STEP, at - (TAPS - 1 - tap), past, count, D).to(tl.float32)
        tl.store(D_W + (tile.to(tl.int64) * TAPS + tap) * CHANNELS + part * D + d, tl.sum(grad * x, 0))


@triton.jit
def convolution_backward(
    D_MIXED: tl.tensor, W: tl.tensor, D_X: tl.tensor, batch: Batch,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Computes D_X, the gradient of the convolution's input, from D_MIXED. Both are BF16 [tokens, CHANNELS]."""
    tile, column = tl.program_id(0), tl.program_id(1) * D
    sequence, d = tl.load(batch.OWNERS + tile), column + tl.arange(0, D)[None, :]
    origin, past, count = span(batch, sequence)
    at = first_position(batch, sequence, tile, count) + tl.arange(0, CHUNK)
    total = tl.zeros((CHUNK, D), tl.float32)
    for tap in tl.static_range(TAPS):
        grad = new_rows(D_MIXED + origin * CHANNELS + column, CHANNELS, at + (TAPS - 1 - tap), past, count, D)
        total += grad.to(tl.float32) * tl.load(W + d * TAPS + tap).to(tl.float32)
    tl.store(D_X + (origin + at)[:, None] * CHANNELS + d, total.to(tl.bfloat16), at[:, None] < count)
