"""The quantizer's arithmetic and SwiGLU, for use inside kernels. Launch those with `enable_fp_fusion=False`."""

import triton
import triton.language as tl

from ..operands import Clamp

FLT_MAX = tl.constexpr(3.4028234663852886e38)


def activation(clamp: Clamp | None) -> tuple[float, float] | tuple[None, None]:
    """Returns the ALPHA and LIMIT arguments of a kernel that calls `swiglu`."""
    return (None, None) if clamp is None else (float(clamp.alpha), float(clamp.limit))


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
def _nearest_e4m3(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rounds a non-negative value to E4M3. Returns the result in FP32, and its 8-bit encoding."""
    size = tl.minimum(size, 448.0)
    exponent = tl.maximum(_bits(size) & 0x7F800000, 121 << 23)
    # After adding this power of two, FP32's last bit is worth one E4M3 step, so the addition does the rounding.
    magic = _float(exponent + (20 << 23))
    total = size + magic
    return total - magic, (_bits(total) & 0xFF) + (exponent >> 20) - (121 << 3)


@triton.jit
def _nearest_e2m1(size: tl.tensor) -> tl.tensor:
    """Rounds a non-negative value to E2M1, and returns it in FP32."""
    size = tl.minimum(size, 6.0)
    # The last bit of 2^22 * anchor is worth one E2M1 step, and is even at a tie. Both multiplications are exact.
    anchor = tl.maximum(size, 1.5)
    return tl.fma(anchor, 4194304.0, tl.fma(anchor, -4194304.0, size))


@triton.jit
def _round_block(size: tl.tensor, target: tl.tensor, decode: tl.tensor) -> tuple[tl.tensor, ...]:
    scale, scale_bits = _nearest_e4m3(target)
    factor = tl.minimum(_over(1.0, scale * decode), FLT_MAX)
    return _nearest_e2m1(size * factor[:, :, None]), scale, scale_bits


@triton.jit
def _add_in_order(total: tl.tensor, terms: tl.tensor) -> tl.tensor:
    if terms.shape[2] == 1:
        term = tl.reshape(terms, (terms.shape[0], terms.shape[1]))
        return term if total is None else total + term
    else:
        halves = tl.reshape(terms, (terms.shape[0], terms.shape[1], 2, terms.shape[2] // 2))
        first, second = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        return _add_in_order(_add_in_order(total, first), second)


@triton.jit
def _squared_error(size: tl.tensor, value: tl.tensor, scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """Returns each block's squared error as the reference does, without dividing each `value * scale * amax` by 1536.

    `scale * amax` has 12 significant bits, so multiplying it by 1 / 1536 in two parts gives the correctly rounded
    quotient. A value is 1 or 3 times a power of two, and 3 times a rounded third rounds back to the whole. Where these
    terms underflow, so do their squares.
    """
    unit = tl.fma(scale, amax * (1365 / 4096 / 512), scale * (amax * (1 / 4096 / 1536)))
    error = value * unit[:, :, None] - size
    return _add_in_order(None, error * error)


@triton.jit
def block_maxima(x: tl.tensor) -> tl.tensor:
    """Returns the int32 bits of each block's largest magnitude. A floating-point maximum would ignore NaN."""
    return tl.max(_bits(x) & 0x7FFFFFFF, 2)


@triton.jit
def load_amax(AMAX: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Loads the FP32 amax of the given rows, and returns the int32 bits of its magnitude."""
    return _bits(tl.load(AMAX + rows)) & 0x7FFFFFFF


@triton.jit
def round_blocks(x: tl.tensor, amax_bits: tl.tensor, FOUR_OVER_SIX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Quantizes x [rows, blocks, 16], given the bits of each row's amax. Both must be BF16 values held in FP32.

    Returns the magnitudes on E2M1's grid, the block scales [rows, blocks], their E4M3 bits, and the outer scales
    [rows]. A row whose amax is not finite gets an outer scale of NaN.
    """
    size, block_amax, amax = _float(_bits(x) & 0x7FFFFFFF), _float(block_maxima(x)), _float(amax_bits)[:, None]
    gain = tl.minimum(_over(1536.0 if FOUR_OVER_SIX else 2688.0, amax), FLT_MAX)
    decode = _over(1.0, gain)

    if FOUR_OVER_SIX:
        target = tl.div_rn(block_amax, tl.full(block_amax.shape, 6.0, tl.float32)) * gain
        value, scale, bits = _round_block(size, target, decode)
        value4, scale4, bits4 = _round_block(size, target * 1.5, decode)
        better = _squared_error(size, value4, scale4, amax) < _squared_error(size, value, scale, amax)
        better &= block_amax * 1536.0 <= FLT_MAX  # beyond that, the reference's errors are infinite
        value = tl.where(better[:, :, None], value4, value)
        scale, bits = tl.where(better, scale4, scale), tl.where(better, bits4, bits)
    else:
        value, scale, bits = _round_block(size, block_amax * (gain * (1.0 / 6.0)), decode)
    return value, scale, bits, tl.where(amax_bits < 0x7F800000, tl.reshape(decode, amax_bits.shape), float("nan"))


@triton.jit
def round_rows(x: tl.tensor, AMAX: tl.tensor, rows: tl.tensor, FOUR_OVER_SIX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Calls `round_blocks` with the amax at `AMAX + rows`, or with each row's own amax if AMAX is None."""
    return round_blocks(x, tl.max(block_maxima(x), 1) if AMAX is None else load_amax(AMAX, rows), FOUR_OVER_SIX)


@triton.jit
def block_values(x: tl.tensor, value: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns code * block scale as FP32 [rows, blocks, 16], from the results of `round_blocks` and the signs of x."""
    return _float(_bits(value * scale[:, :, None]) | (_bits(x) & -0x80000000))


@triton.jit
def dequantized(x: tl.tensor, AMAX: tl.tensor, rows: tl.tensor, FOUR_OVER_SIX: tl.constexpr) -> tl.tensor:
    """Quantizes FP32 x [rows, blocks, 16] with `round_rows`, and returns the dequantized values in FP32."""
    value, scale, _, outer = round_rows(x, AMAX, rows, FOUR_OVER_SIX)
    return block_values(x, value, scale) * outer[:, None, None]


@triton.jit
def _pair_up(x: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    low, high = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
    return low + (high << SHIFT)


@triton.jit
def block_codes(x: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Packs each block's 16 codes into one int64, from the magnitudes of `round_blocks` and the signs of x."""
    # After multiplying by 2^-126, a value's E2M1 code is in bits 22 to 24.
    sizes = _pair_up(_bits(value * 2.0**-126).to(tl.uint32), 4) >> 22
    signs = _pair_up(_bits(x).to(tl.uint32) >> 31, 4)
    words = _pair_up(_pair_up(sizes + (signs << 3), 8), 16)
    return tl.reshape(_pair_up(words.to(tl.int64), 32), (x.shape[0], x.shape[1]))


@triton.jit
def decoded(words: tl.tensor, scale_bits: tl.tensor, outer: tl.tensor) -> tl.tensor:
    """Dequantizes int32 words of 8 codes to FP32 [words, 8]. Each argument is [words, 1]."""
    top = words << (28 - 4 * tl.arange(0, 8))[None, :]
    # Shifted into an FP32, E2M1's bits give 2^-126 times their value and E4M3's give 2^-120, even for subnormals.
    scale = _float(scale_bits.to(tl.int32) << 20) * 2.0**120 * 2.0**118
    return _float((top >> 6) & (0x81C00000 - (1 << 32))) * scale * (outer * 256.0)


@triton.jit
def clamped(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the clamped gate and the clamped up + 1 in FP32, as `Clamp` defines. `tl.minimum` would lose a NaN."""
    return tl.where(gate > LIMIT, LIMIT, gate), tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1.0


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Returns BF16(BF16(silu(gate)) * up) in FP32. ALPHA and LIMIT are the fields of a `Clamp`, or None."""
    gate = gate.to(tl.float32)
    if LIMIT is None:
        # This division is approximate and branch-free, but for every BF16 gate it rounds to the same BF16 as the exact
        # one.
        silu = (gate / (1.0 + tl.exp(-gate))).to(tl.bfloat16)
    else:
        gate, up = clamped(gate, up.to(tl.float32), LIMIT)
        silu, up = (gate / (1.0 + tl.exp(gate * -ALPHA))).to(tl.bfloat16), up.to(tl.bfloat16)
    return (silu.to(tl.float32) * up.to(tl.float32)).to(tl.bfloat16).to(tl.float32)
