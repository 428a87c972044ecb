"""Blackwell's kernel on any device, with only its dot replaced."""

import fp4_dots
import pytest
import torch
from helpers import DEVICE, GPU, dirty_allocator, layer_weights, routed, same_bits, share_equal

from nvfp4_plugins import ExecutionSpec, experts, pack_experts
from nvfp4_plugins.kernels import native_gemm, tensor_cores
from nvfp4_plugins.ops.backend import FP4_CORES, describe
from nvfp4_plugins.reference import experts as reference

DEFAULT = ExecutionSpec()


@pytest.fixture
def blackwell(monkeypatch):
    fp4_dots.pretend_blackwell(monkeypatch, fp4_dots.right)


@pytest.fixture
def unchecked(blackwell, monkeypatch):
    monkeypatch.setattr(tensor_cores, "_choose", lambda device: True)
    monkeypatch.setattr("nvfp4_plugins.kernels.experts.packed_gemm", None)


@pytest.mark.parametrize(
    ("preset", "sizes"),
    [("default", (128, 2048, 768, 8) if GPU else (5, 256, 80, 3)), ("miles", (3, 80, 352, 2))],
)
def test_the_layer_follows_the_reference_in_any_batch(unchecked, preset, sizes):
    spec, (count, hidden, inner, top_k) = ExecutionSpec.preset(preset), sizes
    weights, inputs = layer_weights(count, hidden, inner), routed(4096 if GPU else 30, hidden, count, top_k)
    packed = pack_experts(*weights, spec)
    dirty_allocator()
    whole = experts(*inputs, *weights, spec)
    assert share_equal(whole, reference.forward(*inputs, packed.gate_up_proj, packed.down_proj, spec)[0]) > 0.99
    for tokens in (1, 14):
        assert same_bits(packed(*(x[-tokens:] for x in inputs)), whole[-tokens:])
    other = pack_experts(*weights, spec.replace(four_over_six=not spec.four_over_six))
    assert share_equal(other(*inputs), whole) < 0.5


def test_a_nan_stays_in_its_token(unchecked):
    packed, (hidden, index, weights) = pack_experts(*layer_weights(3, 80, 352), DEFAULT), routed(8, 80, 3, 2)
    want = packed(hidden, index, weights)
    hidden[7, 3] = torch.nan
    got = packed(hidden, index, weights)
    assert same_bits(got[:7], want[:7]) and got[7].isnan().all()


def test_the_self_check_passes_a_right_kernel_in_every_tile_shape(blackwell, monkeypatch, capsys):
    shapes, kernel, state = set(), native_gemm._native_gemm, torch.get_rng_state()

    class Watched:
        def __getitem__(self, grid):
            return lambda *a, **k: shapes.add((k["BM"], k["BK"], a[3] is None)) or kernel[grid](*a, **k)

    monkeypatch.setattr(native_gemm, "_native_gemm", Watched())
    assert describe(DEVICE, DEFAULT)[FP4_CORES] == "used" and tensor_cores.is_native(DEFAULT, DEVICE)
    assert capsys.readouterr().err.count("on FP4 tensor cores, which passed") == 1
    assert shapes == {(bm, bk, by_row) for bm in (64, 128) for bk in (64, 128) for by_row in (False, True)}
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("dot", "fault"),
    [
        ("swaps_nibbles", "differs from the reference"),
        ("flushes_subnormal_scales", "differs from the reference"),
        ("misreads_one_row", "differs from the reference"),
        ("depends_on_the_tile", "depends on its batch"),
        ("does_not_compile", "Error"),
    ],
)
def test_a_wrong_kernel_is_rejected_and_the_16_bit_one_runs(monkeypatch, capsys, dot, fault):
    weights, inputs = layer_weights(3, 96, 96), routed(7, 96, 3, 2)
    want = experts(*inputs, *weights, DEFAULT.replace(tensor_cores="16bit"))
    fp4_dots.pretend_blackwell(monkeypatch, getattr(fp4_dots, dot))
    assert same_bits(experts(*inputs, *weights, DEFAULT), want)
    line = capsys.readouterr().err
    assert "16-bit tensor cores, as the FP4 kernel FAILED" in line and fault in line
    assert describe(DEVICE, DEFAULT)[FP4_CORES] == "not used"


@pytest.mark.parametrize(
    "change",
    [{"tensor_cores": "16bit"}, {"activation_scale": "none"}, {"swiglu_cast": "after"}, {"alignment": "quantizer"}],
)
def test_specs_that_never_touch_the_fp4_kernel(blackwell, monkeypatch, change):
    monkeypatch.setattr(tensor_cores, "_choose", None)
    assert describe(DEVICE, DEFAULT.replace(**change))[FP4_CORES] == "not used"


def test_hopper_says_that_it_takes_the_16_bit_cores(blackwell, monkeypatch, capsys):
    monkeypatch.setattr(tensor_cores, "_capability", lambda device: 90)
    assert not tensor_cores.is_native(DEFAULT, DEVICE)
    assert "sm_90 multiplies the experts on 16-bit tensor cores" in capsys.readouterr().err
