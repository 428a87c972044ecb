"""Stand-ins for the one step of the FP4 kernel that needs Blackwell: a right one, and wrong ones."""

import functools

import triton
import triton.language as tl

from nvfp4_plugins.kernels import native_gemm, packed_gemm, tensor_cores


@triton.jit
def _small_float(bits, MANTISSA: tl.constexpr, BIAS: tl.constexpr):
    exponent, fraction = bits >> MANTISSA, bits & ((1 << MANTISSA) - 1)
    unit = ((tl.maximum(exponent, 1) + (127 - BIAS - MANTISSA)) << 23).to(tl.float32, bitcast=True)
    return tl.where(exponent > 0, fraction + (1 << MANTISSA), fraction).to(tl.float32) * unit


@triton.jit
def _values(codes, scales):
    """As the PTX manual defines the operands: two E2M1 per byte, and an unsigned E4M3 for each 16."""
    nibbles = tl.reshape(tl.join(codes & 15, codes >> 4), (scales.shape[0], scales.shape[1], 16)).to(tl.int32)
    size = _small_float(nibbles & 7, 1, 1) * _small_float(scales.to(tl.int32), 3, 7)[:, :, None]
    return tl.reshape(tl.where(nibbles > 7, -size, size), (codes.shape[0], 2 * codes.shape[1])).to(tl.bfloat16)


@triton.jit
def right(w, w_scales, x, x_scales, acc):
    return packed_gemm._finished(tl.dot(_values(w, w_scales), _values(x, x_scales).T, acc))


@triton.jit
def swaps_nibbles(w, w_scales, x, x_scales, acc):
    return right(w >> 4 | w << 4, w_scales, x, x_scales, acc)


@triton.jit
def flushes_subnormal_scales(w, w_scales, x, x_scales, acc):
    return right(w, w_scales, x, tl.where(x_scales < 8, 0, x_scales), acc)


@triton.jit
def misreads_one_row(w, w_scales, x, x_scales, acc):
    last = tl.arange(0, w.shape[0])[:, None] == w.shape[0] - 1
    return right(w, tl.where(last, w_scales ^ 1, w_scales), x, x_scales, acc)


@triton.jit
def depends_on_the_tile(w, w_scales, x, x_scales, acc):
    """Far inside the tolerance against the reference."""
    return right(w, w_scales, x, x_scales, acc) * (1.0 if x.shape[0] == 128 else 1.0001)


@triton.jit
def does_not_compile(w, w_scales, x, x_scales, acc):
    return tl.dot(w_scales, w, acc)


def pretend_blackwell(monkeypatch, dot):
    monkeypatch.setattr(native_gemm, "_dot", dot)
    monkeypatch.setattr(native_gemm, "_native_gemm", triton.jit(native_gemm._native_gemm.fn))
    monkeypatch.setattr(tensor_cores, "_capability", lambda device: 100)
    monkeypatch.setattr(tensor_cores, "_choose", functools.cache(tensor_cores._choose.__wrapped__))
