"""Stands in for vLLM's main library of operators, which is too large to carry."""

import torch
import triton
import triton.language as tl

_PROBES = [
    "cutlass_group_gemm_supported",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp4",
    "cutlass_scaled_mm_supports_fp8",
]
# vLLM looks these up when it is imported. Calling one fails, for lack of an implementation.
_NAMES = [
    "dynamic_per_token_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
    "rotary_embedding",
    "silu_and_mul",
    "silu_and_mul_per_block_quant",
    "silu_and_mul_quant",
    "static_scaled_fp8_quant",
]

for name in _PROBES:
    setattr(torch.ops._C, name, lambda *capability: False)
for name in _NAMES:
    torch.library.define(f"_C::{name}", "(Tensor(a!) result, Tensor input) -> ()")
torch.ops._C.weak_ref_tensor = lambda tensor: tensor


@triton.jit
def _silu_and_mul(result, source, WIDTH: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    at, inside = source + 2 * WIDTH * row + column, column < WIDTH
    gate, up = tl.load(at, inside).to(tl.float32), tl.load(at + WIDTH, inside).to(tl.float32)
    tl.store(result + WIDTH * row + column, gate * tl.sigmoid(gate) * up, inside)


@torch.library.impl("_C::silu_and_mul", "CUDA")
def silu_and_mul(result, input):
    _silu_and_mul[(result.shape[:-1].numel(),)](result, input, result.shape[-1])
