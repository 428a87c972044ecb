import numpy as np
import pytest
import torch
from helpers import (
    bits,
    check_vectors,
    design_gradients,
    layer_weights,
    randn,
    relative_error,
    routed,
    same_bits,
    vector_files,
)
from torch.utils.checkpoint import checkpoint

from nvfp4_plugins import ExecutionSpec, experts, pack_experts, quantize
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.format import E2M1_VALUES, PackedWeight
from nvfp4_plugins.reference import experts as reference
from nvfp4_plugins.reference import quantize as reference_quantize
from nvfp4_plugins.spec import PRESETS

DEFAULT = ExecutionSpec()
E4M3_VALUES = [(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)][:127]
each_preset = pytest.mark.parametrize("spec", [ExecutionSpec.preset(name) for name in PRESETS], ids=PRESETS)


@vector_files
def test_outside_vectors(path):
    check_vectors(path, "cpu")


def nearest(values, grid):
    """By search. Of two equally near entries the even one wins."""
    distance = np.abs(np.minimum(values, grid[-1]).astype(np.float64)[..., None] - np.array(grid))
    tied = distance == distance.min(-1, keepdims=True)
    return (tied * (2 - np.arange(len(grid)) % 2)).argmax(-1)


def searched(x):
    """The row quantizer of docs/arithmetic.md, in NumPy."""
    f, largest = np.float32, np.finfo(np.float32).max
    x = x.float().numpy().reshape(len(x), -1, 16)
    with np.errstate(all="ignore"):
        gain = np.minimum(f(2688) / np.abs(x).max((1, 2), keepdims=True), largest)
        scales = nearest(np.abs(x).max(2, keepdims=True) * (gain * (f(1) / f(6))), E4M3_VALUES)
        y = x * np.minimum(f(1) / (np.array(E4M3_VALUES, f)[scales] * (f(1) / gain)), largest)
    codes = (nearest(np.abs(y), E2M1_VALUES) + 8 * np.signbit(y)).reshape(len(x), -1)
    return codes[:, 0::2] + 16 * codes[:, 1::2], scales[..., 0], (f(1) / gain).flatten()


@pytest.mark.parametrize("seed", range(8))
def test_quantizer_equals_an_independent_search(seed):
    torch.manual_seed(seed)
    x = (randn(64, 128, spread=seed / 2) * 2.0 ** torch.randint(-130, 90, (64, 1))).bfloat16()
    # Under an amax of 2688 these are E2M1's midpoints and their neighbours.
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]).bfloat16()
    for row, step in enumerate((-1, 0, 1)):
        x[row, 16:32] = (bits(midpoints) + step).view(torch.bfloat16).repeat(2) * torch.tensor(
            [1, -1]
        ).repeat_interleave(8)
        x[row, :16], x[row, 31], x[row, 32:] = 2688, -6, 0
    x[3], x[4, :16] = 0, -0.0
    for got, want in zip(quantize(x), searched(x)):
        assert np.array_equal(bits(got) if got.element_size() == 1 else got, want)


def test_domains_and_fp32_masters():
    x = torch.randn(3, 8, 32)
    for domain, scales in (("row", 24), ("expert", 3), ("tensor", 1)):
        got = quantize(x, domain)
        assert scales // 2 < len(got.outer_scale.unique()) <= scales
        assert all(map(same_bits, got, quantize(x.bfloat16(), domain)))
        assert relative_error(got.dequantize(), x) < 0.11
    assert all(map(same_bits, PackedWeight.tiled(quantize(x, "expert")).expert(1, 32), quantize(x[1], "tensor")))
    assert relative_error(quantize(x, four_over_six=True).dequantize(), x) < relative_error(quantize(x).dequantize(), x)


@each_preset
def test_layer_is_close_to_fp64_and_the_same_on_both_sides(spec):
    (gate_up, down), (hidden, index, weights) = layer_weights(5, 96, 48), routed(33, 96, 5, 3)
    got = experts(hidden, index, weights, gate_up.float(), down.float(), spec)
    gate, up = torch.einsum("th,tkih->tki", hidden.double(), gate_up.double()[index]).chunk(2, -1)
    h = torch.nn.functional.silu(gate) * up
    want = torch.einsum("tki,tkhi,tk->th", h, down.double()[index], weights.double())
    assert 0.05 < relative_error(got, want) < 0.3
    assert relative_error(experts(hidden, index, weights, gate_up, down, spec.unquantized()), want) < 0.01

    packed = pack_experts(gate_up, down, spec)
    with torch.autocast("cpu", torch.bfloat16):
        assert same_bits(packed(hidden, index.flip(1), weights.flip(1)), got)
        assert same_bits(experts(hidden, index, weights, gate_up, down, spec), got)
    assert same_bits(packed(hidden[7:8], index[7:8].int(), weights[7:8].float()), got[7:8])


def test_foreign_settings_change_the_result_and_a_tensor_scale_ties_the_batch():
    weights, inputs = layer_weights(3, 64, 32), routed(16, 64, 3, 2)
    want = experts(*inputs, *weights, DEFAULT)
    for change in ({"activation_scale": "tensor"}, {"swiglu_cast": "after"}, {"router_weight": "before_fc2"}):
        spec = DEFAULT.replace(**change)
        got = experts(*inputs, *weights, spec)
        assert 0.003 < relative_error(got, want) < 0.3
        alone = experts(*(x[:1] for x in inputs), *weights, spec)
        assert same_bits(alone, got[:1]) != ("activation_scale" in change)


@each_preset
def test_gradients_follow_the_design(spec):
    (hidden, index, weights), matrices = routed(40, 96, 5, 3), layer_weights(6, 96, 48)
    index[0] = -1
    leaves, grad = [t.clone().requires_grad_() for t in (hidden, weights, *matrices)], randn(40, 96)
    want = design_gradients(grad, hidden, index, weights, *matrices, spec)
    got = torch.autograd.grad(experts(leaves[0], index, *leaves[1:], spec), leaves, grad)
    assert max(map(relative_error, got, want)) < 0.005
    assert not got[2][5].any() and not got[1][0].any()
    moved = torch.autograd.grad(
        experts(leaves[0], index, *leaves[1:], spec.replace(router_weight="before_fc2")), leaves, grad
    )
    assert max(map(relative_error, moved, want)) < 0.3 and not same_bits(moved[3], got[3])


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_non_finite_values(bad):
    (gate_up, down), (hidden, index, weights) = layer_weights(3, 32, 16), routed(4, 32, 3, 2)
    want = experts(hidden, index, weights, gate_up, down, DEFAULT)
    hidden[3, 5] = bad
    got = experts(hidden, index, weights, gate_up, down, DEFAULT)
    assert got[3].isnan().all() and same_bits(got[:3], want[:3])
    down[1, 2, 3] = bad
    with pytest.raises(SettingError, match="down_proj holds a NaN"):
        pack_experts(gate_up, down, DEFAULT)


def test_operators_pass_torchs_checks_and_take_no_tokens():
    (hidden, index, weights), matrices = routed(4, 32, 3, 2), layer_weights(3, 32, 16)
    assert experts(hidden[:0], index[:0], weights[:0], *matrices, DEFAULT).shape == (0, 32)
    arguments = hidden.requires_grad_(), index, weights, *matrices, DEFAULT.key, False
    for extras in ((None, None, None), (*torch.randn(2, 3, 32, device=hidden.device).bfloat16(), (1.702, 7.0))):
        assert set(torch.library.opcheck(torch.ops.nvfp4_plugins.experts, arguments + extras).values()) == {"SUCCESS"}


def test_bad_arguments_are_named():
    (hidden, index, weights), (gate_up, down) = routed(4, 32, 3, 2), layer_weights(3, 32, 16)
    for call, message in [
        (lambda: quantize(torch.ones(2, 24)), "is 24: NVFP4 needs a multiple of 16"),
        (lambda: quantize(torch.ones(2, 16), "rows"), "did you mean 'row'"),
        (lambda: quantize(torch.ones(2, 16, dtype=torch.int8)), "cannot quantize"),
        (lambda: experts(hidden.half(), index, weights, gate_up, down, DEFAULT), "FP16"),
        (lambda: experts(hidden, index[:3], weights, gate_up, down, DEFAULT), r"not \[T, 32\]"),
        (lambda: experts(hidden, index, weights, gate_up, down.mT, DEFAULT), r"not \[E, 2I, H\]"),
    ]:
        with pytest.raises(SettingError, match=message):
            call()


def test_unchanged_weights_are_quantized_once_and_the_cache_cannot_go_stale(monkeypatch):
    inputs, matrices = routed(9, 64, 3, 2), [torch.nn.Parameter(w) for w in layer_weights(3, 64, 32)]
    pack, calls = reference_quantize.pack, []
    monkeypatch.setattr(reference_quantize, "pack", lambda *arguments: calls.append(1) or pack(*arguments))

    def packings(spec=DEFAULT):
        want = pack_experts(*matrices, spec)(*inputs)
        calls.clear()
        got = experts(*inputs, *matrices, spec)
        assert same_bits(got, want)
        if got.requires_grad:
            got.sum().backward()
        return len(calls)

    with torch.no_grad():
        assert packings() == 2
    assert packings() == packings() == 0
    torch.optim.Adam(matrices, 0.01).step()
    assert packings() == 2
    matrices[1].data[0, 0, 0] += 100  # which no version counter sees
    assert packings() == 1
    assert packings(ExecutionSpec.preset("miles")) == 2


@each_preset
@pytest.mark.parametrize("ranks", [1, 2])
def test_what_a_recomputation_repeats_and_what_waits_for_the_backward_pass(monkeypatch, spec, ranks):
    (hidden, index, weights), matrices, grad = routed(9, 64, 3, 2), layer_weights(3, 64, 32), randn(9, 64)
    leaves, calls, second = [t.requires_grad_() for t in (hidden, weights, *matrices)], [], reference.second_linear
    monkeypatch.setattr(reference, "second_linear", lambda *arguments: calls.append(1) or second(*arguments))
    monkeypatch.setattr("nvfp4_plugins.ops.experts._among_ranks", lambda: ranks > 1)
    own_operands = spec.backward == "dequantized"

    want = experts(hidden, index, weights, *matrices, spec)
    packed = any(saved is not None and saved.dtype == torch.uint8 for saved in want.grad_fn.saved_tensors)
    assert packed == (own_operands and ranks == 1)
    gradients = torch.autograd.grad(want, leaves, grad)

    calls.clear()
    got = checkpoint(experts, hidden, index, weights, *matrices, spec, use_reentrant=False)
    assert same_bits(got, want) and all(map(same_bits, torch.autograd.grad(got, leaves, grad), gradients))
    assert len(calls) == (1 if own_operands else 2)
