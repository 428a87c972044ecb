"""Other implementations of one expert layer.

Each takes the BF16 weights and returns `prepare(hidden, index, weights)`, which returns the call to time.
"""

import functools

import torch


def vllm_bf16(gate_up, down):
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    return lambda x, index, p: functools.partial(fused_experts, x, gate_up, down, p.float(), index.int())


def vllm_fp8(gate_up, down):
    """W8A8 with a scale for each block of 128 x 128 weights, as verl's `rollout.quantization=fp8` makes it."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def quantize(weight):
        blocks = weight.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
        scales = blocks.abs().amax((2, 4), keepdim=True).float() / 448
        return (blocks / scales).clamp_(-448, 448).to(torch.float8_e4m3fn).view(weight.shape), scales[:, :, 0, :, 0]

    weights, scales = zip(quantize(gate_up), quantize(down))
    config = fp8_w8a8_moe_quant_config(*scales, block_shape=[128, 128])
    return lambda x, index, p: functools.partial(
        fused_experts, x, *weights, p.float(), index.int(), quant_config=config
    )


def marlin(gate_up, down):
    """NVFP4 weights with BF16 activations. The bytes are random, as only their time counts."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
    from vllm.scalar_type import scalar_types

    codes, scales, device = [], [], down.device
    for experts, n, k in (gate_up.shape, down.shape):
        codes.append(torch.randint(256, (experts, k // 16, 8 * n), dtype=torch.uint8, device=device).view(torch.int32))
        scale = torch.randint(128, 160, (experts, k // 16, n), dtype=torch.uint8, device=device)
        scales.append(scale.view(torch.float8_e4m3fn))
    outer = torch.full((len(down),), 2.0**110, device=device)
    rest = {"global_scale1": outer, "global_scale2": outer, "workspace": marlin_make_workspace_new(device, 4)}
    return lambda x, index, p: functools.partial(
        fused_marlin_moe, x, *codes, None, None, *scales, p.float(), index.int(), scalar_types.float4_e2m1f.id, **rest
    )


def humming(gate_up, down):
    """NVFP4 weights with BF16 activations: the two GEMMs alone, without sorting, SwiGLU or the combine."""
    from humming.layer import HummingLayer
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    def pack(weight):
        experts, n, k = weight.shape
        nvfp4 = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
        with torch.device(weight.device):
            layer = HummingLayer(
                shape_n=n, shape_k=k, num_experts=experts, torch_dtype=weight.dtype, weight_config=nvfp4
            )
            layer.load_from_unquantized(weight)
            layer.transform()
        return layer

    def gemm(layer, x, index):
        tuning = get_heuristics_config(layer.humming_config, shape_m=index.numel(), gemm_type="indexed")
        with torch.device(x.device):
            rows, owners, count = generate_moe_tensors(index, len(down), "indexed", tuning["block_shape"][0])[2:]
        return functools.partial(
            layer, inputs=x, sorted_ids=rows, expert_ids=owners, num_tokens_padded=count, top_k=index.numel() // len(x),
            tuning_config=tuning, compute_config={"gemm_type": "indexed"},
        )  # fmt: skip

    first, second = pack(gate_up), pack(down)

    def prepare(x, index, p):
        calls = gemm(first, x, index), gemm(second, x.new_empty(index.numel(), down.shape[2]).normal_(), index)
        return lambda: [call() for call in calls]

    return prepare


def transformers_bf16(hidden, index, weights, gate_up, down):
    """transformers' default experts, `grouped_mm`."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    experts, width, inner = down.shape
    sizes = {"num_experts": experts, "hidden_size": width, "moe_intermediate_size": inner}
    with torch.device("meta"):
        module = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm"))
    module.gate_up_proj, module.down_proj = gate_up, down
    return functools.partial(module, hidden, index, weights)


def liger(hidden, index, weights, gate_up, down):
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return functools.partial(LigerFusedMoEFunction.apply, hidden, gate_up, down, index.int(), weights)


SAMPLERS = {"vLLM BF16": vllm_bf16, "vLLM FP8": vllm_fp8, "Marlin": marlin, "Humming GEMMs": humming}
LEARNERS = {"transformers": transformers_bf16, "Liger": liger}
SLOW_TO_COMPILE = "Marlin", "Humming GEMMs", "Liger"
