import pytest
import torch
import triton
import triton.language as tl
from helpers import DEVICE, check_vectors, randn, same_bits, vector_files

from nvfp4_plugins import quantize
from nvfp4_plugins.format import PackedWeight, QuantizedTensor
from nvfp4_plugins.kernels.packed_gemm import decode
from nvfp4_plugins.kernels.quantize import pack, rounded, unpack
from nvfp4_plugins.reference import experts as reference
from nvfp4_plugins.reference.quantize import quantize as reference_quantize


@vector_files
def test_outside_vectors(path):
    check_vectors(path, DEVICE)


@pytest.mark.parametrize("four_over_six", [False, True])
@pytest.mark.parametrize(
    ("domain", "width"), [("row", 16), ("row", 704), ("row", 2048), ("expert", 96), ("tensor", 160)]
)
def test_equals_the_reference(domain, width, four_over_six):
    x = randn(4, 4099 if DEVICE.type == "cuda" else 131, width, spread=3.0)
    x[0, 0], x[0, 1, :16], x[1, 2, 0] = 0, -0.0, 1e7
    x[2] *= 2.0**-120
    # Whole numbers tie and leave blocks without error. Large rows make 4over6's errors overflow.
    x[3] = randn(*x[3].shape).mul(2).round().clamp(-6, 6) * 2.0 ** (torch.arange(len(x[3])) % 126)[:, None].to(x)
    x[3, 124] = 2.0**124
    want = reference_quantize(x.cpu(), domain, four_over_six)
    assert all(map(same_bits, quantize(x, domain, four_over_six), want))
    assert all(map(same_bits, packed := pack(x, domain, four_over_six), PackedWeight.tiled(want)))
    assert same_bits(unpack(packed, width), want.dequantize(torch.bfloat16))
    assert same_bits(rounded(x, domain, four_over_six=four_over_six), want.dequantize(torch.bfloat16))
    assert not same_bits(quantize(x, domain, not four_over_six).codes, want.codes)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_non_finite_input_marks_its_row_alone(bad):
    x = randn(4, 64)
    x[2, 37] = bad
    got, want = quantize(x), reference_quantize(x.cpu(), "row", False)
    assert got.outer_scale.isnan().tolist() == [False, False, True, False]
    assert same_bits(got.codes, want.codes) and same_bits(got.block_scales, want.block_scales)
    got = pack(x[None], "row", False).expert(0, 64)
    assert got.outer_scale.isnan().tolist() == [False, False, True, False]
    assert same_bits(got.codes, want.codes) and same_bits(got.block_scales, want.block_scales)


@triton.jit
def _decode(WORDS, SCALES, OUT):
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    words, scales = tl.load(WORDS + row * 8 + tl.arange(0, 8)[None]), tl.load(SCALES + row * 4 + tl.arange(0, 4)[None])
    tl.store(OUT + row * 64 + tl.arange(0, 64)[None], decode(words, scales))


def test_every_code_decodes_under_every_scale_at_every_position():
    scale, shift, k = torch.meshgrid(torch.arange(127), torch.arange(16), torch.arange(64), indexing="ij")
    nibbles = ((k + shift + k // 16) % 16).flatten(0, 1).to(torch.uint8)
    scales = ((scale + k) % 127)[..., ::16].flatten(0, 1).to(torch.uint8).contiguous()
    codes = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    out = torch.empty(len(codes), 64, dtype=torch.bfloat16, device=DEVICE)
    _decode[(127,)](codes.view(torch.int32).to(DEVICE), scales.to(DEVICE), out)
    want = QuantizedTensor(codes, scales.view(torch.float8_e4m3fn), None).block_values()
    assert same_bits(out.float() * 256, want.view(-1, 4, 2, 2, 4).permute(0, 2, 4, 1, 3).flatten(1))


def test_swiglu_agrees_on_every_gate():
    gate = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16).view(64, 1024)
    for up in (torch.ones_like(gate), randn(64, 1024, device="cpu")):
        both = torch.cat([gate, up], -1)
        got, want = rounded(both.to(DEVICE), None, gated=True).cpu(), reference.swiglu(both)
        agree = (got == want) | (got.isnan() & want.isnan()) | ((gate < -88) & (got == 0))
        assert agree.all(), gate[~agree]
