"""megatron-core alone. These run on the release that verl needs and on the newest, on the CPU and on a GPU."""

import dataclasses
import weakref
from importlib.metadata import version

import megatron_setup
import pytest
import torch
from helpers import DEVICE, layer_weights, randn, same_bits
from megatron_moe import EXPERTS, HIDDEN, INNER, TOKENS, alone, gradients, measure, measure_on_rank, moe_layer, ours

from nvfp4_plugins import ExecutionSpec, experts
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.learners.megatron import patch_points, settings
from nvfp4_plugins.learners.megatron.experts import replace_experts
from nvfp4_plugins.patch_points import missing_patch_points

SPEC = ExecutionSpec()
CASES = {
    "allgather": ("allgather", False, "default"),
    "alltoall": ("alltoall", False, "minite"),
    "allgather grouped": ("allgather", True, "miles"),
    "alltoall grouped, FP32 router": ("alltoall", True, "default", "fp32"),
}


@pytest.fixture
def weights():
    with alone():
        yield layer_weights(EXPERTS, HIDDEN, INNER)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return megatron_setup.on_ranks(2, tmp_path_factory.mktemp("ranks"), measure_on_rank, CASES)


def check(seen):
    print(f"megatron-core {version('megatron-core')} on {DEVICE}: {seen}")
    assert seen["equal"] and seen["error"] <= 1 and max(seen["gradient errors"]) < 2**-6
    assert not seen["Megatron's own"][0] and seen["Megatron's own"][1] > 5
    assert not seen["weight before FC2"][0]


@pytest.mark.parametrize("case", CASES)
def test_experts_on_two_ranks(two_ranks, case):
    for seen in two_ranks(case):
        check(seen)


@pytest.mark.parametrize("case", CASES)
def test_each_expert_has_the_samplers_bits_and_the_layer_is_within_rounding(weights, case):
    check(measure(*CASES[case]))


@pytest.mark.parametrize("recompute", [None, "selective"])
def test_ddp_accumulates_micro_batches_in_main_grad(weights, recompute):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    plain, want = ours(moe_layer(weights), SPEC), [0, 0]
    changes = {"gradient_accumulation_fusion": True, "recompute_granularity": recompute, "recompute_modules": ["moe"]}
    layer = moe_layer(weights, grouped=True, **changes)
    names = list(layer.state_dict())
    overlapped = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=True)
    wrapped = DistributedDataParallel(layer.config, overlapped, layer)
    ours(wrapped, SPEC).zero_grad_buffer()
    # One token leaves half of the experts idle, and DDP waits for their gradients too.
    for tokens in (1, TOKENS):
        x, grad = randn(tokens, 1, HIDDEN).requires_grad_(), randn(tokens, 1, HIDDEN)
        plain.zero_grad()
        plain(x)[0].backward(grad)
        want = [total + one.float() for total, one in zip(want, gradients(plain))]
        with wrapped.no_sync():
            wrapped(x)[0].backward(grad)
    assert all(map(same_bits, gradients(layer, "main_grad"), want)) and all(total.any() for total in want)
    assert list(layer.state_dict()) == names and all(weight.grad is None for weight in layer.parameters())


@pytest.mark.parametrize("grouped", [False, True])
def test_the_hooks_of_the_linears_run_before_their_weights_are_read(weights, grouped):
    layer, x = ours(moe_layer(weights, grouped), SPEC), randn(TOKENS, 1, HIDDEN)
    assert layer(x)[0].any()
    for name, module in layer.experts.named_modules():
        if name.endswith("linear_fc2"):
            module.register_forward_pre_hook(lambda linear, _: [w.data.zero_() for w in linear.parameters()] and None)
    assert not layer(x)[0].any()


def test_no_copy_of_the_weights_waits_for_the_backward_pass(weights):
    layer, stacks = moe_layer(weights), []

    def watched(index, *tensors):
        stacks.extend(weakref.ref(stack.untyped_storage()) for stack in tensors[-2:])
        return experts(*tensors, SPEC)

    replace_experts([layer], watched)
    out = layer(randn(TOKENS, 1, HIDDEN))[0]
    assert out.requires_grad and [stack() for stack in stacks] == [None, None]


@pytest.mark.parametrize(("rows", "used"), [(0, 0), (5, 0), (5, 3)])
def test_a_rank_without_tokens_and_rows_that_are_left_over(weights, rows, used):
    layer, x = ours(moe_layer(weights), SPEC), randn(rows, HIDDEN)
    x[used:] = torch.nan
    out = layer.experts(x, torch.tensor([0] * (EXPERTS - 1) + [used]), torch.ones(rows, device=DEVICE))[0]
    out.sum().backward()
    assert out.any(-1).tolist() == [True] * used + [False] * (rows - used)
    for gradient in gradients(layer):
        assert gradient.isfinite().all() and not gradient[:-1].any() and gradient[-1].any() == bool(used)


@pytest.mark.parametrize(
    ("name", "value"),
    [("add_bias_linear", True), ("fp8", "e4m3"), ("expert_tensor_parallel_size", 2), ("moe_expert_capacity_factor", 1),
     ("activation_func", torch.nn.functional.gelu), ("gated_linear_unit", False), ("delay_wgrad_compute", True),
     ("moe_expert_rank_capacity_factor", 1.5)],
)  # fmt: skip
def test_what_a_models_own_config_switches_on_is_refused(weights, name, value):
    layer = moe_layer(weights)
    setattr(layer.config, name, value)
    with pytest.raises(SettingError, match=rf"Megatron's {name}=.*; (set it to|remove it)"):
        ours(layer, SPEC)


def test_the_release_has_every_patch_point_and_field():
    from megatron.core.transformer import TransformerConfig

    assert missing_patch_points(patch_points.CORE) == []
    fields = {field.name for field in dataclasses.fields(TransformerConfig)}
    absent = {name for _, name, _, _ in settings._RULES} - fields
    assert not absent or version("megatron-core") in patch_points.RELEASES
