"""Our bytes against the reference quantizers of the two releases, set up by our settings through their own code."""

import os
import random

import pytest
import torch
from helpers import randn, same_bits
from vendor_cases import MILES, both_roundings

from nvfp4_plugins import quantize
from nvfp4_plugins.ops.experts import pack_weight
from nvfp4_plugins.selfcheck.compare import differing_bytes
from nvfp4_plugins.vendors import flashinfer, settings, transformer_engine

pytestmark = pytest.mark.filterwarnings("ignore:The FLASHINFER_NVFP4_4OVER6")


@pytest.fixture(params=[0.0, 1.0, 3.0], ids=["normal", "heavy tails", "tiny blocks"])
def x(request):
    """Fresh in every run. A failure shows its seed, which NVFP4_SEED repeats."""
    print("NVFP4_SEED", seed := int(os.environ.get("NVFP4_SEED", random.SystemRandom().getrandbits(32))))
    torch.manual_seed(seed)
    rows = randn(256, 512, spread=request.param) * (4 * torch.randn(256, 1)).exp()
    rows[3, 32:48], rows[4, ::3] = 0.0, -0.0
    return rows.bfloat16()


def differs_from_te(te, quantizer, x, ours):
    theirs = te.reference(quantizer, x)
    return differing_bytes(ours, theirs.data, theirs.scale)


@both_roundings
def test_activations_have_transformer_engines_bytes(te, x, spec):
    quantizer, ours = transformer_engine.quantizers(spec)[0], quantize(x, "row", spec.four_over_six)
    assert differs_from_te(te, quantizer, x, ours) == 0
    encode = torch.tensor(6.0 * (quantizer.nvfp4_e4m3_max or 448)) / te.reference(quantizer, x).global_amax_row
    assert same_bits(ours.outer_scale, torch.ones(()) / encode)


@both_roundings
def test_the_weights_that_we_send_have_transformer_engines_bytes(te, x, spec):
    weight, quantizer = x.view(8, 32, -1), transformer_engine.quantizers(spec)[1]
    sent = pack_weight(weight, spec)
    for expert, matrix in enumerate(weight):
        assert differs_from_te(te, quantizer, matrix, sent.expert(expert, x.shape[1])) == 0


@both_roundings
def test_activations_have_flashinfers_bytes(kernels, x, spec):
    flashinfer.start(spec, 256, 64, x.device)
    ours, (codes, scales, outer) = quantize(x, "row", spec.four_over_six), flashinfer.quantize_tokens(x, spec)
    assert differing_bytes(ours, codes, scales) == 0 and same_bits(ours.outer_scale, outer)


@pytest.mark.parametrize(
    ("field", "operand"),
    [("row_scaled_activation", 0), ("nvfp4_4over6", 0), ("nvfp4_4over6_err_mode", 0), ("disable_2d_quantization", 1)],
)
def test_transformer_engines_defaults_give_other_bytes(te, monkeypatch, field, operand):
    arguments = {name: value for name, value in settings.recipe_arguments(MILES).items() if name != field}
    monkeypatch.setattr(settings, "recipe_arguments", lambda spec: arguments)
    x, quantizer = randn(64, 256), transformer_engine.quantizers(MILES)[operand]
    assert differs_from_te(te, quantizer, x, quantize(x, ("row", "expert")[operand], True)) > 100


@pytest.mark.parametrize("suffix", ["", "_E4M3_USE_256", "_ERR_MODE"])
def test_flashinfers_defaults_give_other_bytes(kernels, suffix):
    x = randn(64, 256)
    flashinfer.start(MILES, 256, 64, x.device)
    del os.environ[f"FLASHINFER_NVFP4_4OVER6{suffix}"]
    assert differing_bytes(quantize(x, "row", True), *flashinfer.quantize_tokens(x, MILES)[:2]) > 100


def test_only_the_sign_of_zero_is_overlooked():
    ours = quantize(torch.tensor([[0.0, 0.0, 1.0, 6.0] * 4]))
    for byte, flip, count in ((0, 0x88, 0), (0, 0x01, 1), (1, 0x08, 1), (1, 0x80, 1)):
        codes = ours.codes.clone()
        codes[0, byte] ^= flip
        assert differing_bytes(ours, codes, ours.block_scales) == count
    assert differing_bytes(ours, ours.codes, ours.block_scales.view(torch.uint8) ^ 1) == 1
