"""The 8-bit KV cache, matching `reference.kv_cache` bit for bit.

Inside kernels, heads of size D are held as [rows, WIDTH], padded with zeros to a power of two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import kv_cache as reference
from .sizes import next_power_of_2

_PER_CODE = tl.constexpr(1 / reference.LARGEST_CODE)
_SMALLEST_SCALE = tl.constexpr(reference.SMALLEST_SCALE)


@triton.jit
def hadamard(x: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Rotates BF16 heads and returns them in FP32. See `reference.kv_cache.hadamard`."""
    BLOCK: tl.constexpr = D & -D
    y, second = x.to(tl.float32), tl.arange(0, 2)[None, :, None] == 1
    for bit in tl.static_range(8):
        if (1 << bit) < BLOCK:
            own = tl.reshape(y, (x.shape[0] * x.shape[1] // (2 << bit), 2, 1 << bit))
            # Integer sums wrap around, so a pair's sum minus a value's own bits gives its partner's bits, in any
            # layout.
            bits = own.to(tl.int32, bitcast=True)
            other = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
            y = tl.reshape(other + tl.where(second, -own, own), x.shape)
    return y * BLOCK**-0.5


@triton.jit
def _quantize(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the codes (sign in bit 15, magnitude in bits 0 to 6) and the BF16 scales of FP32 heads."""
    bits = x.to(tl.int32, bitcast=True)
    scale = tl.max(bits & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True) * _PER_CODE
    scale = tl.where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale).to(tl.bfloat16)
    factor = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale.to(tl.float32))
    magnitude = (tl.abs(x) * factor[:, None] + 8388608.0).to(tl.int32, bitcast=True) & 0x7F
    return magnitude | (bits >> 16) & 0x8000, scale


@triton.jit
def store_codes(
    CODES: tl.tensor, SCALES: tl.tensor, x: tl.tensor, live: tl.tensor, D: tl.constexpr
) -> None:  # fmt: skip
    """Quantizes FP32 heads and writes the `live` rows to the cache. CODES and SCALES hold one pointer per row."""
    code, scale = _quantize(x)
    d = tl.arange(0, x.shape[1])[None, :]
    partner = tl.gather(code, tl.broadcast_to((d + D // 2) % D, x.shape), 1)
    byte = (code & 0x7F | partner >> 15 << 7).to(tl.int8)
    tl.store(CODES[:, None] + d % (D // 2) * 2 + d // (D // 2), byte, live[:, None] & (d < D))
    tl.store(SCALES, scale, live)


@triton.jit
def code_of_pair(pairs: tl.tensor, scales: tl.tensor, SECOND: tl.constexpr) -> tl.tensor:
    """Dequantizes the first or the SECOND code of each int16 pair to BF16.

    `scales` must be 64 times the stored scales: masking out the other code leaves a BF16 that is 2^-133 times the
    code's value, and the first multiplication restores only 2^127 of that.
    """
    SWAP: tl.constexpr = "prmt.b32 code, $1, 0, 0x2301;" if SECOND else "mov.b32 code, $1;"
    ASM: tl.constexpr = (
        "{.reg .b32 code, zero, large; mov.b32 zero, 0x80008000; mov.b32 large, 0x7F007F00;" + SWAP
        + "and.b32 code, code, 0x807F807F; fma.rn.bf16x2 code, code, large, zero; fma.rn.bf16x2 $0, code, $2, zero;}"
    )  # fmt: skip
    return tl.inline_asm_elementwise(ASM, "=r,r,r", [pairs, scales], tl.bfloat16, is_pure=True, pack=2)


@triton.jit
def load_codes(PAIRS: tl.tensor, SCALES: tl.tensor, live: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads and dequantizes heads to BF16 [rows, WIDTH], given one pointer per row. Masked rows are zero."""
    scales = (tl.load(SCALES, live, 0.0).to(tl.float32) * 64).to(tl.bfloat16)[:, None]
    # Each pair is loaded twice to avoid a `tl.join`, after which Triton would permute the matmul's inner dimension and
    # so change its bits.
    d = tl.arange(0, WIDTH)[None, :]
    pairs = tl.load(PAIRS[:, None] + d % (D // 2), live[:, None] if D == WIDTH else live[:, None] & (d < D), 0)
    return tl.where(d < D // 2, code_of_pair(pairs, scales, False), code_of_pair(pairs, scales, True))


@triton.jit(do_not_specialize=["count"])
def _as_cached(
    X: tl.tensor, Y: tl.tensor, count: int,
    D: tl.constexpr, ROTATE: tl.constexpr, TO_CODES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, d = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, next_power_of_2(D))
    live = (row < count) & (d < D)[None, :]
    x = tl.load(X + row * D + d[None, :], live, 0.0)
    y = hadamard(x, D) if ROTATE else x.to(tl.float32)
    if TO_CODES:
        code, scale = _quantize(y)
        y = (code & 0x7F).to(tl.float32) * scale.to(tl.float32)[:, None]
        y = (y.to(tl.int32, bitcast=True) | code >> 15 << 31).to(tl.float32, bitcast=True)
    tl.store(Y + row * D + d[None, :], y.to(tl.bfloat16), live)


def as_cached(x: Tensor, rotate: bool, to_codes: bool) -> Tensor:
    """Applies the 8-bit cache's rotation, its rounding or both to BF16 heads. See `reference.kv_cache.as_cached`."""
    y, size = torch.empty_like(x), x.shape[-1]
    count, rows = x.numel() // size, 4096 // next_power_of_2(size)
    _as_cached[(triton.cdiv(count, rows),)](x, y, count, size, rotate, to_codes, rows, enable_fp_fusion=False)
    return y
