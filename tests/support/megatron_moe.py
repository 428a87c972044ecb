"""megatron-core's real MoE layer, with our experts in it. Spawned processes must be able to import this."""

import contextlib
import dataclasses

import megatron_setup
import torch
from helpers import DEVICE, GPU, layer_weights, randn, relative_error, same_bits
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron_layers import GROUPED

from nvfp4_plugins import ExecutionSpec, experts, pack_experts
from nvfp4_plugins.learners.megatron.experts import LINEARS, expert_weights, replace_experts

EXPERTS, TOP_K = 8, 4
HIDDEN, INNER, TOKENS = (2048, 768, 512) if GPU else (64, 32, 24)


@contextlib.contextmanager
def parallel():
    """Each rank holds a share of the experts."""
    parallel_state.initialize_model_parallel(expert_model_parallel_size=torch.distributed.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()


@contextlib.contextmanager
def alone():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(megatron_setup.backend(1), store=store, rank=0, world_size=1)
    with parallel():
        yield
    torch.distributed.destroy_process_group()


def moe_layer(weights, grouped=False, **changes):
    fields = {
        "num_layers": 1,
        "hidden_size": HIDDEN,
        "num_attention_heads": 2,
        "num_moe_experts": EXPERTS,
        "moe_router_topk": TOP_K,
        "moe_ffn_hidden_size": INNER,
        "moe_grouped_gemm": False,
        "moe_router_load_balancing_type": "none",
        "expert_model_parallel_size": torch.distributed.get_world_size(),
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "bf16": True,
        "params_dtype": torch.bfloat16,
    }
    parts = get_moe_module_spec(use_te=False, num_experts=EXPERTS, moe_grouped_gemm=False).keywords["submodules"]
    if grouped:
        parts = dataclasses.replace(parts, experts=GROUPED)
    layer = MoELayer(TransformerConfig(**fields | changes), parts, layer_number=1).to(DEVICE)
    with torch.no_grad():
        layer.router.weight.copy_(weights[0][:, 0])
        for projection, whole in zip(LINEARS, weights):
            for weight, expert in zip(expert_weights(layer, projection), layer.local_expert_indices):
                weight.copy_(whole[expert])
    return layer


def ours(layer, spec):
    replace_experts([layer], lambda index, *tensors: experts(*tensors, spec))
    return layer


def gradients(layer, name="grad"):
    return [torch.stack([getattr(weight, name) for weight in expert_weights(layer, part)]) for part in LINEARS]


def _forward(layer, x, sampler):
    """The output, whether each expert gave the sampler's bits, and the layer's error in units of its rounding."""
    calls = []
    layer.experts.register_forward_hook(lambda module, inputs, output: calls.append((*inputs, output[0])))
    out = layer(x)[0]
    with torch.no_grad():
        ((rows, counts, probs, got),) = calls
        ids = torch.tensor(layer.local_expert_indices).repeat_interleave(counts.cpu()).to(DEVICE)[:, None]
        fc2 = sampler.by_slot(rows, ids, probs[:, None])[:, 0]
        unweighted = layer.experts(rows, counts, torch.ones_like(probs))[0]
        # Adding 0 drops the sign of a zero, as the sum over experts does.
        equal = same_bits(unweighted, fc2 + 0) and same_bits(got, fc2 * probs[:, None].bfloat16() + 0)

        p, index = layer.router(x)[0].topk(TOP_K)
        terms = sampler.by_slot(x[:, 0], index, p).float() * p[..., None]
        # Megatron rounds each term and each partial sum to BF16, and the sampler rounds the whole sum.
        rounding = (TOP_K + 1) * 2**-8 * terms.abs().sum(1)
        error = (out[:, 0].float() - sampler(x[:, 0], index, p)).abs() / rounding.clamp(min=1e-30)
    return out, equal, error.max().item()


def measure(dispatcher, grouped, preset, router_dtype=None):
    """Compares this rank's part of the layer with one sampler, and one learner, that hold every expert."""
    torch.manual_seed(0)
    spec, ranks, rank = ExecutionSpec.preset(preset), torch.distributed.get_world_size(), torch.distributed.get_rank()
    weights = layer_weights(EXPERTS, HIDDEN, INNER)
    inputs, grad = (randn(ranks, TOKENS, 1, HIDDEN) for _ in range(2))
    sampler, x = pack_experts(*weights, spec), inputs[rank].clone().requires_grad_()
    settings = {"moe_token_dispatcher_type": dispatcher, "moe_router_dtype": router_dtype}
    layer = ours(moe_layer(weights, grouped, **settings), spec)
    out, equal, error = _forward(layer, x, sampler)
    out.backward(grad[rank])

    whole = [tensor.clone().requires_grad_() for tensor in (inputs, *weights)]
    router = moe_layer(weights, **settings).router
    for own in range(ranks):
        p, index = router(whole[0][own])[0].topk(TOP_K)
        experts(whole[0][own, :, 0], index, p, *whole[1:], spec).backward(grad[own, :, 0])
        if own == rank:
            router_grad = router.weight.grad.clone()
        router.weight.grad = None
    want = [whole[0].grad[rank], router_grad, *(weight.grad[layer.local_expert_indices] for weight in whole[1:])]
    got = [x.grad, layer.router.weight.grad, *gradients(layer)]

    early = ours(moe_layer(weights, grouped, **settings), spec.replace(router_weight="before_fc2"))
    return {
        "equal": equal,
        "error": error,
        "gradient errors": list(map(relative_error, got, want)),
        "Megatron's own": _forward(moe_layer(weights, **settings), x, sampler)[1:],
        "weight before FC2": _forward(early, x, sampler)[1:],
    }


def measure_on_rank(folder, name, *arguments):
    with parallel():
        return measure(*arguments)
