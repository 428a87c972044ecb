import pytest
import torch
from helpers import (
    DEVICE,
    GPU,
    design_gradients,
    dirty_allocator,
    layer_weights,
    needs_gpu,
    randn,
    relative_error,
    routed,
    same_bits,
    share_equal,
)
from torch.utils.checkpoint import checkpoint

from nvfp4_plugins import ExecutionSpec, experts, pack_experts, quantize
from nvfp4_plugins.format import weight_parts
from nvfp4_plugins.kernels import launch
from nvfp4_plugins.kernels.experts import expert_linear, gemm_for
from nvfp4_plugins.kernels.routing import route
from nvfp4_plugins.ops.experts import pack_weight
from nvfp4_plugins.reference import experts as reference

DEFAULT = ExecutionSpec()
SPECS = {name: ExecutionSpec.preset(name) for name in ("default", "minite", "miles", "w4a16")}
SPECS["bf16"] = DEFAULT.unquantized()
each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
# Qwen3-30B-A3B's layer on the GPU.
E, H, INNER, TOP_K = (128, 2048, 768, 8) if GPU else (5, 96, 48, 3)


def expected(packed, hidden, index, weights):
    return reference.forward(hidden, index, weights, packed.gate_up_proj, packed.down_proj, packed.spec)[0]


def test_routes_are_the_references():
    index = torch.randint(-1, 7, (300, 3), device=DEVICE)  # with repeats, -1 and an id beyond the last
    routes = route(index, 6, gemm_for(DEFAULT, DEVICE))
    tiles, size = [], routes.settings["BM"]
    for expert, rows, tokens, _ in reference.route(index, 6):
        assert routes.offsets[expert : expert + 2].tolist() == [rows.start, rows.stop]
        assert routes.tokens[rows].tolist() == tokens.tolist()
        tiles += [[expert, first, rows.stop] for first in range(rows.start, rows.stop, size)]
    assert routes.tiles[: len(tiles)].tolist() == tiles and not routes.tiles[len(tiles) :].any()
    ids = torch.where(index < 0, 6, index)
    assert torch.equal(routes.slots.long(), ids.argsort(dim=1, stable=True))
    assert torch.equal(routes.rows < 0, ids.sort(1).values == 6)


@pytest.mark.parametrize("spread", [0.0, 1.5])
@pytest.mark.parametrize("tokens", [8, 2048] if GPU else [20])
def test_a_linear_has_the_references_bits(tokens, spread):
    weight = pack_weight(randn(4, 2 * INNER, H, spread=spread / 2), DEFAULT)
    x, index = randn(tokens, H, spread=spread), torch.arange(4, device=DEVICE).expand(tokens, 4).contiguous()
    got = expert_linear(x, route(index, 4, gemm_for(DEFAULT, DEVICE)), weight, DEFAULT, second=False)
    want = torch.cat([reference.linear(quantize(x), weight.expert(e, H)) for e in range(4)]).bfloat16()
    print(f"equal to the reference: {share_equal(got, want):.6%} of {got.numel()}")
    assert share_equal(got, want) >= 0.9999
    control = torch.cat([reference.linear(quantize(x, "tensor"), weight.expert(e, H)) for e in range(4)]).bfloat16()
    assert share_equal(got, control) < 0.5


@each_spec
def test_learner_and_sampler_agree_and_follow_the_reference(spec):
    weights, inputs = layer_weights(E, H, INNER), routed(256 if GPU else 9, H, E, TOP_K)
    packed = pack_experts(*weights, spec)
    got = packed(*inputs)
    assert same_bits(got, experts(*inputs, *weights, spec))
    # Sums of BF16 activations are not exact in FP32, so they round differently more often.
    assert share_equal(got, expected(packed, *inputs)) > (0.99 if spec.activation_scale == "row" else 0.8)
    assert relative_error(got, expected(packed, *inputs)) < 2e-3
    other = spec.replace(four_over_six=not spec.four_over_six) if spec.quantized else DEFAULT
    assert relative_error(pack_experts(*weights, other)(*inputs), got) > 0.02


@each_spec
def test_a_token_does_not_depend_on_its_batch(spec):
    counts = [1, 2, 3, 8, 31, 33, 64, 128, 129, 160, 161, 384, 385, 513, 768, 769, 1536, 1537, 4096] if GPU else [1, 14]
    total = 16384 if GPU else 30
    weights, inputs = layer_weights(E, H, INNER), routed(total, H, E, TOP_K)
    whole, packed = experts(*inputs, *weights, spec), pack_experts(*weights, spec)
    for count in counts:
        chosen = torch.randperm(total, device=DEVICE)[:count]
        assert same_bits(packed(*(x[chosen] for x in inputs)), whole[chosen]), count


@pytest.mark.parametrize(("hidden", "inner"), [(128, 704), (80, 352), (16, 160), (96, 96)])
def test_awkward_sizes(hidden, inner):
    packed, inputs = pack_experts(*layer_weights(3, hidden, inner), DEFAULT), routed(7, hidden, 3, 2)
    assert share_equal(packed(*inputs), expected(packed, *inputs)) > 0.999


@needs_gpu
@pytest.mark.parametrize(("count", "top_k"), [(512, 10), (60, 4), (1, 1)])
def test_other_numbers_of_experts(count, top_k):
    packed = pack_experts(*layer_weights(count, 256, 64), DEFAULT)
    for tokens in (1, 100, 3000):
        inputs = routed(tokens, 256, count, top_k)
        assert share_equal(packed(*inputs), expected(packed, *inputs)) > 0.999


@pytest.mark.parametrize("junk", [float("nan"), float("inf"), 3e38])
def test_junk_in_padding_rows_and_scratch_touches_no_other_token(junk):
    packed, (hidden, index, weights) = pack_experts(*layer_weights(E, H, INNER), DEFAULT), routed(8, H, E, TOP_K)
    want = packed(hidden, index, weights)
    hidden[5:, 3], index[6], index[7] = junk, 0, -1
    dirty_allocator(junk)
    got = packed(hidden, index, weights)
    assert same_bits(got[:5], want[:5])
    assert (got[7] == 0).all()
    assert junk == 3e38 or got[5].isnan().all()


def gradients(grad, hidden, index, weights, gate_up, down, spec, run=experts):
    leaves = [t.clone().requires_grad_() for t in (hidden, weights, gate_up, down)]
    return torch.autograd.grad(run(leaves[0], index, *leaves[1:], spec), leaves, grad)


@each_spec
def test_gradients_follow_the_design(spec):
    count = 16 if GPU else E
    arguments = *routed(2048 if GPU else 40, H, count, TOP_K), *layer_weights(count, H, INNER)
    grad = randn(*arguments[0].shape)
    got = gradients(grad, *arguments, spec)
    errors = [relative_error(a, b) for a, b in zip(got, design_gradients(grad, *arguments, spec))]
    print("gradient errors:", errors)
    assert max(errors) < 0.005
    if spec.quantized:
        other = spec.replace(backward="original" if spec.backward == "dequantized" else "dequantized")
        assert relative_error(got[0], design_gradients(grad, *arguments, other)[0]) > 0.02


@pytest.mark.parametrize(
    ("sizes", "tma"),
    [([0, 1, 63, 65, 0, 127, 129], False), ([0, 1, 63, 65, 0, 127, 129], True), ([0, 0, 200, 0, 0, 0, 0], False)],
)
def test_uneven_experts_in_recycled_memory(monkeypatch, sizes, tma):
    if not GPU and tma:
        monkeypatch.setattr(launch, "grouped_gemm", lambda *sizes: {"BM": 128, "BN": 64, "BK": 64})
    if not (GPU and tma):
        monkeypatch.setattr(launch, "uses_tma", lambda device: tma)
    index = torch.arange(-1, 7).repeat_interleave(torch.tensor([3, *sizes]))[:, None].to(DEVICE)
    arguments = randn(len(index), 48), index, randn(len(index), 1), *layer_weights(7, 48, 32)
    grad = randn(len(index), 48)
    dirty_allocator()
    got = gradients(grad, *arguments, DEFAULT)
    assert all(relative_error(a, b) < 0.006 for a, b in zip(got, design_gradients(grad, *arguments, DEFAULT)))
    empty = torch.tensor(sizes) == 0
    assert not any(part.any() for part in (got[0][:3], got[1][:3], got[2][empty], got[3][empty]))


@pytest.mark.parametrize("name", ["default", "bf16"])
def test_gradients_are_the_same_from_packed_weights_from_parameters_and_in_halves(monkeypatch, name):
    arguments = randn(5, H), *routed(5, H, 2, 2), *layer_weights(2, H, INNER), SPECS[name]
    want = gradients(*arguments)
    monkeypatch.setattr("nvfp4_plugins.ops.experts._among_ranks", lambda: True)
    for run in (experts, lambda *a: checkpoint(experts, *a, use_reentrant=False)):
        assert all(map(same_bits, gradients(*arguments, run=run), want))


@needs_gpu
def test_recompute_and_torch_compile_keep_the_bits():
    arguments = randn(40, H), *routed(40, H, 16, TOP_K), *layer_weights(16, H, INNER), DEFAULT
    want = gradients(*arguments)
    for run in (lambda *a: checkpoint(experts, *a, use_reentrant=False), torch.compile(experts, fullgraph=True)):
        assert all(map(same_bits, gradients(*arguments, run=run), want))


@needs_gpu
def test_graph_replay_follows_new_weights_and_routes_without_cpu_synchronisation():
    old, new = (pack_experts(*layer_weights(E, H, INNER), DEFAULT) for _ in range(2))
    inputs, graph = routed(32, H, E, TOP_K), torch.cuda.CUDAGraph()
    before = old(*inputs)
    with torch.cuda.graph(graph):
        out = old(*inputs)
    fresh = routed(32, H, E, TOP_K)
    for target, source in zip(
        [*old.gate_up_proj, *old.down_proj, *inputs], [*new.gate_up_proj, *new.down_proj, *fresh]
    ):
        target.copy_(source)
    graph.replay()
    assert same_bits(out, new(*fresh)) and not same_bits(out, before)

    arguments = randn(32, H), *fresh, *layer_weights(E, H, INNER), DEFAULT
    gradients(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_rows_beyond_2_to_the_31_elements():
    weights, inputs = layer_weights(16, H, INNER), routed((1 << 17) + 4096, H, 16, TOP_K)
    grad = torch.zeros_like(inputs[0])
    grad[-64:] = randn(64, H)
    tail = [x[-64:] for x in inputs]
    assert same_bits(experts(*inputs, *weights, DEFAULT)[-64:], experts(*tail, *weights, DEFAULT))
    got, want = gradients(grad, *inputs, *weights, DEFAULT), gradients(grad[-64:], *tail, *weights, DEFAULT)
    assert relative_error(got[0][-64:], want[0]) < 1e-3 and relative_error(got[2][-1], want[2][-1]) < 1e-2


@needs_gpu
def test_weights_beyond_2_to_the_31_elements():
    shapes = (80, 4096, 7168), (80, 7168, 2048)
    gate_up, down = (torch.empty(s, dtype=torch.bfloat16, device=DEVICE).normal_(0, 0.02) for s in shapes)
    hidden, weights, last = randn(4, 7168), randn(4, 1), torch.full((4, 1), 79, device=DEVICE)
    for spec in (DEFAULT, SPECS["bf16"]):
        packed, alone = pack_experts(gate_up, down, spec), pack_experts(gate_up[-1:], down[-1:], spec)
        assert same_bits(weight_parts(packed.gate_up_proj)[0][-1:], weight_parts(alone.gate_up_proj)[0])
        assert same_bits(packed(hidden, last, weights), alone(hidden, last * 0, weights))
