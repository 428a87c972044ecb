"""The quantizer's arithmetic, for use inside kernels. Launch those with `enable_fp_fusion=False`."""

import triton
import triton.language as tl

FLT_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _over(a: tl.constexpr, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(b.shape, a, tl.float32), b)


@triton.jit
def _round(size: tl.tensor, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rounds a non-negative FP32 value to a small float. Returns its value and its encoding."""
    exponent = tl.maximum(_bits(size) & 0x7F800000, (127 + MIN_EXPONENT) << 23)
    # Adding this power of two leaves the small float's step as the last bit, so the addition does the rounding.
    magic = _float(exponent + ((23 - MANTISSA) << 23))
    total = size + magic
    return total - magic, (_bits(total) & 0xFF) + (exponent >> (23 - MANTISSA)) - ((127 + MIN_EXPONENT) << MANTISSA)


@triton.jit
def _round_block(size: tl.tensor, target: tl.tensor, decode: tl.tensor) -> tuple[tl.tensor, ...]:
    scale, scale_bits = _round(tl.minimum(target, 448.0), 3, -6)
    factor = tl.minimum(_over(1.0, scale * decode), FLT_MAX)
    value, code = _round(tl.minimum(size * factor[:, :, None], 6.0), 1, 0)
    return value * scale[:, :, None], code, scale_bits


@triton.jit
def _add_in_order(total: tl.tensor, terms: tl.tensor) -> tl.tensor:
    if terms.shape[2] == 1:
        return total + tl.reshape(terms, total.shape)
    else:
        halves = tl.reshape(terms, (terms.shape[0], terms.shape[1], 2, terms.shape[2] // 2))
        first, second = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        return _add_in_order(_add_in_order(total, first), second)


@triton.jit
def _squared_error(size: tl.tensor, value: tl.tensor, amax: tl.tensor) -> tl.tensor:
    error = tl.div_rn(value * amax[:, :, None], tl.full(size.shape, 1536.0, tl.float32)) - size
    return _add_in_order(tl.zeros((size.shape[0], size.shape[1]), tl.float32), error * error)


@triton.jit
def encode(x: tl.tensor, AMAX: tl.tensor, rows: tl.tensor, FOUR_OVER_SIX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Quantizes FP32 [rows, blocks, 16], by the amax at `AMAX + rows` or else by each row's own.

    Returns code times block scale, the codes, the block scales' bits and the outer scales.
    """
    # Maxima are taken on the bits: a float maximum would skip NaN.
    size_bits = _bits(x) & 0x7FFFFFFF
    block_bits = tl.max(size_bits, 2)
    amax_bits = tl.max(block_bits, 1) if AMAX is None else _bits(tl.load(AMAX + rows)) & 0x7FFFFFFF
    finite = amax_bits < 0x7F800000
    size, block_amax, amax = _float(size_bits), _float(block_bits), _float(amax_bits)[:, None]
    gain = tl.minimum(_over(1536.0 if FOUR_OVER_SIX else 2688.0, amax), FLT_MAX)
    decode = _over(1.0, gain)

    if FOUR_OVER_SIX:
        target = tl.div_rn(block_amax, tl.full(block_amax.shape, 6.0, tl.float32)) * gain
        value, code, scale = _round_block(size, target, decode)
        value4, code4, scale4 = _round_block(size, target * 1.5, decode)
        better = _squared_error(size, value4, amax) < _squared_error(size, value, amax)
        value, code = tl.where(better[:, :, None], value4, value), tl.where(better[:, :, None], code4, code)
        scale = tl.where(better, scale4, scale)
    else:
        value, code, scale = _round_block(size, block_amax * (gain * (1.0 / 6.0)), decode)

    sign = _bits(x) ^ size_bits
    outer = tl.where(finite, tl.reshape(decode, finite.shape), float("nan"))
    return _float(_bits(value) | sign), code | ((sign >> 28) & 8), scale, outer


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """BF16(BF16(silu(gate)) * up), as FP32."""
    gate = gate.to(tl.float32)
    # This division is approximate and has no branch. For every BF16 gate, it rounds as the exact one does.
    silu = (gate / (1.0 + tl.exp(-gate))).to(tl.bfloat16)
    return (silu.to(tl.float32) * up.to(tl.float32)).to(tl.bfloat16).to(tl.float32)
