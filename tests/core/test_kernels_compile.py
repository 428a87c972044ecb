"""No GPU is needed to compile the kernels at real sizes and see that they fit."""

import re

import pytest
import torch
import triton
from compiler import compile_only
from sass import overwritten_operands

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.kernels import delta_net, experts, fused, latent, launch, layout, packed_gemm, router, strict
from nvfp4_plugins.kernels.quantize import empty_operand, pack
from nvfp4_plugins.operands import (
    Clamp,
    DeltaCache,
    DeltaWeights,
    ExpertExtras,
    KvCache,
    LatentRotation,
    Rotation,
    SigmoidScores,
    delta_page_size,
)
from nvfp4_plugins.sequences import Sequences

# sm_86 and sm_89 have the least of the GPUs that take sm_80's tiles.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10, 103: 227 << 10, 120: 99 << 10}
FP4_INSTRUCTION = {100: "tcgen05.mma", 103: "tcgen05.mma", 120: "mma.sync"}
# Decoding with Qwen3.5's heads of 256 takes more shared memory than sm_86, sm_89 and sm_120 have.
FURTHER_HEADS = [
    pytest.param(*case, marks=pytest.mark.extended)
    for case in ((80, 256), (90, 256), (100, 256), (120, 256), (103, 128))
]
# sm_103 takes sm_100's tiles and instructions.
CAPABILITIES = (80, 90, 100, pytest.param(103, marks=pytest.mark.extended), 120)
each_gpu = pytest.mark.parametrize("capability", CAPABILITIES)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def check(compiled, capability):
    assert compiled
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
        if kernel.name in ("_pack", "_pack_tiles", "_operand", "_rounded", "_add_and_norm", "_between_linears"):
            assert not kernel.metadata.enable_fp_fusion and "div.rn.ftz" not in kernel.asm["ptx"], kernel.name
        native = set(re.findall(r"(tcgen05\.mma|mma\.sync)\S*kind::mxf4nvf4\.block_scale", kernel.asm["ptx"]))
        assert native == ({FP4_INSTRUCTION[capability]} if kernel.name == "_native_gemm" else set()), kernel.name
        # A kernel that may start early and did not wait would read inputs that are not yet written.
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == kernel.metadata.launch_pdl, kernel.name
        assert capability != 90 or overwritten_operands(kernel) == [], kernel.name


@each_gpu
def test_experts(monkeypatch, capability):
    compiled = compile_only(monkeypatch, capability)
    weights = empty(128, 1536, 2048), empty(128, 2048, 768)
    for spec, counts in ((ExecutionSpec(), (1, 64, 256, 1024, 16384)), (ExecutionSpec.preset("miles"), (16384,))):
        packed = [pack(weight, spec.weight_scale, spec.four_over_six) for weight in weights]
        for count in counts:
            inputs = empty(count, 2048), empty(count, 8, dtype=torch.int64), empty(count, 8)
            experts.forward(*inputs, *weights, spec.unquantized())
            out, fc1, fc2 = experts.forward(*inputs, *packed, spec)
        # Both ways for the backward pass to get its operands.
        experts.backward(out, *inputs, *((*weights, fc1, fc2) if spec.four_over_six else (*packed, fc1, None)), spec)
    check(compiled, capability)
    assert ("_native_gemm" in {kernel.name for kernel in compiled}) == (capability in FP4_INSTRUCTION)


@each_gpu
def test_fused_steps(monkeypatch, capability):
    compiled, spec, x = compile_only(monkeypatch, capability), ExecutionSpec(), empty(1, 2048)
    packed = [pack(weight, "row", False) for weight in (empty(128, 1536, 2048), empty(128, 2048, 768))]
    _, _, operand = fused.add_and_norm(x, x, 1.0, x[0], 1e-6, spec)
    rows = fused.run_experts(empty(1, 128), 8, True, None, empty(1, dtype=torch.int64), x, operand, *packed, spec)
    fused.add_and_norm(x, rows, 1.0, x[0], 1e-6, None)
    check(compiled, capability)

    compiled.clear()
    for x in (empty(1, 2048), empty(4096, 2048)):
        operand, fast = empty_operand(x, 2048), ExecutionSpec.preset("fast")
        fused.run_experts(x[:, :128], 8, True, None, None, x, operand, *packed, fast)
    check(compiled, capability)
    assert "_operand" not in {kernel.name for kernel in compiled}


@pytest.mark.parametrize("count", [1, 8])
def test_routers_of_few_experts(monkeypatch, count):
    compiled, slots = compile_only(monkeypatch, 90), empty(count, dtype=torch.int64)
    router.top_k_and_route(empty(count, 16), 4, False, None, slots, launch.packed_gemm)
    sigmoid = SigmoidScores(empty(6, dtype=torch.float32), 3, 2, 2.5)
    router.top_k_and_route(empty(count, 6, dtype=torch.float32), 2, True, sigmoid, slots, launch.packed_gemm)
    check(compiled, 90)


@triton.jit
def unfinished(acc):
    return acc


def test_without_its_wait_the_packed_gemm_overwrites_operands_in_use(monkeypatch):
    compiled = compile_only(monkeypatch, 90)
    monkeypatch.setattr(packed_gemm, "_finished", unfinished)
    for name in ("_tile", "_packed_gemm"):
        monkeypatch.setattr(packed_gemm, name, triton.jit(getattr(packed_gemm, name).fn))
    packed = [pack(weight, "row", False) for weight in (empty(16, 128, 256), empty(16, 256, 64))]
    experts.forward(empty(512, 256), empty(512, 4, dtype=torch.int64), empty(512, 4), *packed, ExecutionSpec())
    assert any(map(overwritten_operands, compiled))


@pytest.mark.parametrize("capability", FP4_INSTRUCTION)
def test_blackwell_with_narrow_tiles_and_on_16_bit_cores(monkeypatch, capability):
    compiled = compile_only(monkeypatch, capability)
    packed = [pack(weight, "row", False) for weight in (empty(8, 1408, 704), empty(8, 704, 704))]
    for cores, name in (("auto", "_native_gemm"), ("16bit", "_packed_gemm")):
        compiled.clear()
        for count in (1, 1024):
            inputs = empty(count, 704), empty(count, 8, dtype=torch.int64), empty(count, 8)
            experts.forward(*inputs, *packed, ExecutionSpec(tensor_cores=cores))
        check(compiled, capability)
        assert {kernel.name for kernel in compiled if "gemm" in kernel.name} == {name}


@each_gpu
def test_strict_operations(monkeypatch, capability):
    compiled = compile_only(monkeypatch, capability)
    for count in (1, 64, 1024, 16384):
        strict.linear(empty(count, 2048), empty(4096, 2048), None)
    strict.rms_norm(empty(9, 2048), empty(2048), 1e-6)
    strict.top_k(empty(9, 128), 8, True)
    strict.top_k(empty(9, 128, dtype=torch.float32), 8, True, SigmoidScores(empty(128, dtype=torch.float32), 2, 1, 2.5))
    strict.log_softmax(empty(9, 151936, dtype=torch.float32))
    logits, labels = empty(9, 151936), empty(9, dtype=torch.int64)
    logprob, entropy, lse = strict.score(logits, labels, 0.7, 151669)
    strict.score_backward(logprob, logprob, logits, labels, entropy, lse, 0.7, 151669)
    strict.rope(empty(9, 32, 128), empty(9, 64), empty(9, 64))
    check(compiled, capability)


@pytest.mark.parametrize(
    ("capability", "size"), [(80, 128), (90, 128), (100, 128), (120, 128), (90, 64), *FURTHER_HEADS]
)
def test_attention(monkeypatch, capability, size):
    compiled = compile_only(monkeypatch, capability)
    q, k, lse = empty(9, 32, size), empty(9, 4, size), empty(32, 9, dtype=torch.float32)
    counts, table, slots = empty(9, dtype=torch.int32), empty(9, 128, dtype=torch.int32), empty(9, dtype=torch.int64)
    flat, rotation = Sequences(counts, counts, counts, 9), Rotation(*[empty(9, 32)] * 2, *[empty(size)] * 2, 1e-6)
    strict.attention(q, k, k, flat, 0.1, q, lse)
    strict.as_cached(k, rotate=True, to_codes=True)
    values, codes = empty(99, 64, 4, size), empty(99, 64, 4, size, dtype=torch.int8)
    for cache in (KvCache(values, values), KvCache(codes, codes, empty(99, 64, 4), empty(99, 64, 4))):
        strict.paged_attention(q, k, k, cache, slots, Sequences(counts, counts, table, 9), 0.1, q, rotation)
    on_hopper = (capability, size) == (90, 128)
    if on_hopper:
        strict.attention_backward(q, q, k, k, flat, 0.1, q, lse)
    check(compiled, capability)
    # With wider operands the tensor cores would get a product's inner dimension in another order.
    assert {width for kernel in compiled for width in re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])} <= {"2"}
    names = {kernel.name for kernel in compiled if "hopper" in kernel.name}
    assert names == ({"_hopper_prefill", "_hopper_decode", "_hopper_backward"} if on_hopper else set())


@pytest.mark.extended
@pytest.mark.parametrize(("capability", "heads"), [(90, 20), (90, 128), (80, 20), (100, 16), (120, 20)])
def test_latent_attention(monkeypatch, capability, heads):
    compiled, (plain, value) = compile_only(monkeypatch, capability), (192, 256) if heads == 20 else (128, 128)
    counts, table = empty(9, dtype=torch.int32), empty(9, 128, dtype=torch.int32)
    for count in (9, 1024):
        inputs = empty(count, heads, plain + 64), empty(count, 576), empty(heads * (plain + value), 512)
        out, lse = empty(count, heads, value), empty(heads, count, dtype=torch.float32)
        latent.attention(*inputs, Sequences(counts, counts, counts, 9), 0.1, out, lse)
    rotation, slots = LatentRotation(*empty(2, count, 32), True, empty(512), 1e-6), empty(count, dtype=torch.int64)
    latent.paged_attention(*inputs, empty(99, 64, 576), slots, Sequences(counts, counts, table, 9), 0.1, out, rotation)
    check(compiled, capability)
    assert {width for kernel in compiled for width in re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])} <= {"2"}
    assert (latent.choose(inputs[1], 512).__name__.endswith("hopper")) == (capability == 90)


@pytest.mark.extended
@pytest.mark.parametrize("capability", [90, 120])
def test_gpt_oss(monkeypatch, capability):
    compiled, q, k = compile_only(monkeypatch, capability), empty(9, 64, 64), empty(9, 8, 64)
    counts, table, slots = empty(9, dtype=torch.int32), empty(9, 128, dtype=torch.int32), empty(9, dtype=torch.int64)
    for window in (None, 128):
        flat, paged = Sequences(counts, counts, counts, 9), Sequences(counts, counts, table, 9)
        strict.attention(q, k, k, flat, 0.1, q, empty(64, 9, dtype=torch.float32), window, empty(64))
        strict.paged_attention(
            q, k, k, KvCache(*empty(2, 99, 64, 8, 64)), slots, paged, 0.1, q, None, window, empty(64)
        )
    assert {width for kernel in compiled for width in re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])} <= {"2"}

    weights = layout.transposed(empty(32, 2880, 5760), True), layout.transposed(empty(32, 2880, 2880), False)
    layout.restored(weights[0], True)
    spec, extras = ExecutionSpec(), ExpertExtras(empty(32, 5760), empty(32, 2880), Clamp(1.702, 7.0))
    packed = [pack(weight, "row", False) for weight in weights]
    for count in (64, 8192):
        inputs = empty(count, 2880), empty(count, 4, dtype=torch.int64), empty(count, 4)
        experts.forward(*inputs, *weights, spec.unquantized(), extras)
        out, fc1, _ = experts.forward(*inputs, *packed, spec, extras)
        operand, fast = empty_operand(out, 2880), ExecutionSpec.preset("fast")
        fused.run_experts(empty(count, 32), 4, True, None, None, out, operand, *packed, fast, extras)
    experts.backward(out, *inputs, *packed, fc1, None, spec, extras)
    check(compiled, capability)


@pytest.mark.extended
@each_gpu
def test_delta_net(monkeypatch, capability):
    compiled, counts = compile_only(monkeypatch, capability), empty(9, dtype=torch.int32)
    inputs = *empty(9, 8256).split([8192, 32, 32], 1), DeltaWeights(empty(8192, 4), empty(32), empty(32)), 128
    cache = DeltaCache(empty(99, delta_page_size(32, 128, 8192, 4)), counts)
    for longest, kept in ((1, cache), (9, cache), (9, None)):
        sequences = Sequences(empty(10, dtype=torch.int32), counts, counts, longest)
        out = delta_net.forward(*inputs, sequences, kept)
    drafting = *inputs[:3], inputs[3]._replace(taps=empty(8192, 7)), 128
    for longest in (1, 9):
        delta_net.forward(*drafting, Sequences(sequences.query_starts, counts, counts, longest), cache)
    assert {width for kernel in compiled for width in re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])} <= {"2"}
    forward = len(compiled)
    delta_net.backward(out, *inputs, sequences)
    assert not any("wgmma" in kernel.asm["ptx"] for kernel in compiled[forward:])
    check(compiled, capability)
