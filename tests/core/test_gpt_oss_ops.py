"""What gpt-oss adds to attention and to the experts, against transformers' own code."""

import types

import pytest
import torch
from attending import packed
from helpers import DEVICE, randn, relative_error, routed, same_bits
from torch.utils.checkpoint import checkpoint
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts, eager_attention_forward

from nvfp4_plugins import ExecutionSpec, experts, pack_experts
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.operands import Clamp, ExpertExtras
from nvfp4_plugins.ops import strict
from nvfp4_plugins.ops.experts import combine
from nvfp4_plugins.ops.layout import deinterleaved, transposed


@pytest.mark.parametrize("window", [None, 5])
def test_sinks_and_windows_follow_transformers(window):
    leaves = [x.float().requires_grad_() for x in (*(randn(40, n, 16) for n in (6, 2, 2)), randn(6) * 2)]
    age = torch.arange(20, device=DEVICE)[:, None] - torch.arange(20, device=DEVICE)
    mask = torch.where((age >= 0) & (age < (window or 20)), 0, -torch.inf)
    module = types.SimpleNamespace(num_key_value_groups=3, sinks=leaves[3], training=False)
    heads = (x.unflatten(0, (2, 20)).transpose(1, 2) for x in leaves[:3])
    want, grad = eager_attention_forward(module, *heads, mask, 0.25)[0].flatten(0, 1), randn(40, 6, 16)
    got = strict.attention(*leaves[:3], packed([20, 20]), 0.25, window=window, sinks=leaves[3])
    assert relative_error(got, want) < 0.004
    assert max(map(relative_error, *(torch.autograd.grad(y, leaves, grad) for y in (got, want)))) < 0.01
    for other in ({"window": window}, {"window": 6, "sinks": leaves[3]}):
        assert relative_error(strict.attention(*leaves[:3], packed([20, 20]), 0.25, **other), want) > 0.05


def stock_experts():
    """Its FC1 often passes the limit."""
    config = GptOssConfig(hidden_size=48, intermediate_size=32, num_local_experts=4, experts_implementation="eager")
    module = GptOssExperts(config).to(DEVICE)
    for name, parameter in module.named_parameters():
        parameter.data = randn(*parameter.shape).float() * (32 if name == "down_proj_bias" else 0.5)
    return module


def arguments_of(module, spec):
    extras = ExpertExtras(deinterleaved(module.gate_up_proj_bias), module.down_proj_bias, Clamp(1.702, 7.0))
    return transposed(module.gate_up_proj, True), transposed(module.down_proj), spec, extras


@pytest.mark.parametrize("backward", ["dequantized", "original"])
def test_bf16_experts_follow_transformers(backward):
    module, (hidden, index, weights) = stock_experts(), routed(60, 48, 4, 2)
    hidden, weights = (x.float().requires_grad_() for x in (hidden, weights))
    *arguments, extras = arguments_of(
        module, ExecutionSpec(weight_scale="none", activation_scale="none", backward=backward)
    )
    got, want = experts(hidden, index, weights, *arguments, extras), module(hidden, index, weights)
    assert relative_error(got, want) < 0.005
    leaves, grad = [hidden, weights, *module.parameters()], torch.randn_like(want)
    # A value that BF16 rounds onto the limit gets a gradient here, and none in FP32.
    assert max(map(relative_error, *(torch.autograd.grad(y, leaves, grad) for y in (got, want)))) < 0.06
    for other in (extras._replace(clamp=Clamp(1.702, 99.0)), extras._replace(gate_up_bias=module.gate_up_proj_bias)):
        assert relative_error(experts(hidden, index, weights, *arguments, other), want) > 0.03


@pytest.mark.parametrize("preset", ["default", "w4a16"])
def test_learner_recomputation_sampler_and_ranks_agree(preset):
    module, inputs, spec = stock_experts(), routed(9, 48, 4, 2), ExecutionSpec.preset(preset)

    def learner(*inputs):
        return experts(*inputs, *arguments_of(module, spec))

    want, again, sampler = (
        learner(*inputs),
        checkpoint(learner, *inputs, use_reentrant=False),
        pack_experts(*arguments_of(module, spec)),
    )
    assert all(
        same_bits(y, want) for y in (again, sampler(*inputs), combine(sampler.by_slot(*inputs), *inputs[1:], spec))
    )
    assert all(map(same_bits, *(torch.autograd.grad(y, list(module.parameters()), inputs[0]) for y in (want, again))))
    assert not same_bits(pack_experts(*arguments_of(module, spec)[:3])(*inputs), want)


def test_what_does_not_fit_is_refused():
    *arguments, extras = arguments_of(stock_experts(), ExecutionSpec())
    with pytest.raises(SettingError, match="biases"):
        pack_experts(*arguments, extras._replace(down_bias=None))
    for wrong in ({"window": 0}, {"sinks": randn(3)}):
        with pytest.raises(SettingError, match=next(iter(wrong))):
            strict.attention(*randn(3, 2, 2, 16), packed([2]), 0.25, **wrong)
