"""Megatron's local layers, with what verl otherwise takes from Transformer Engine: packed attention, and norms."""

import copy
import dataclasses
import functools
import sys

import torch
from helpers import randn
from megatron.core.models.gpt.experimental_attention_variant_module_specs import get_linear_attention_pattern
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset


class GroupedLinear(torch.nn.Module):
    """The parameters of Transformer Engine's class, which cannot be imported here."""

    def __init__(self, count, inputs, outputs, config, **unused):
        super().__init__()
        self.num_gemms = count
        alike = config.expert_model_parallel_size == config.tensor_model_parallel_size == 1
        for index in range(count):
            self.register_parameter(f"weight{index}", torch.nn.Parameter(randn(outputs, inputs)))
            getattr(self, f"weight{index}").allreduce = alike


GROUPED = functools.partial(TEGroupedMLP, submodules=GroupedMLPSubmodules(GroupedLinear, GroupedLinear))


class Attention(torch.nn.Module):
    def __init__(self, config, **unused):
        super().__init__()

    def forward(self, q, k, v, mask, packed_seq_params, **unused):
        lengths = packed_seq_params.cu_seqlens_q_padded.diff().tolist()
        sequences = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)))
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*one, is_causal=True, enable_gqa=True) for one in sequences], 1).transpose(0, 1)


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's local norm refuses sequence parallelism, which its MoE layer needs under tensor parallelism."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


def layer_spec(config, vp_stage=None):
    if mappings := sys.modules.get("megatron.bridge.models.conversion.param_mapping"):
        mappings.AutoMapping.register_module_type("GroupedLinear", "replicated")
    plain = copy.copy(config)
    plain.experimental_attention_variant, plain.layernorm_zero_centered_gamma = None, False
    block = get_gpt_decoder_block_spec(plain, False, config.normalization, vp_stage=vp_stage)
    block.layer_norm = RMSNorm
    for layer in (spec.submodules for spec in block.layer_specs):
        attention = layer.self_attention.submodules
        attention.core_attention = Attention
        layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
        if config.multi_latent_attention:
            attention.q_layernorm = attention.kv_layernorm = RMSNorm
        elif config.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = RMSNorm
        if config.moe_grouped_gemm and hasattr(parts := layer.mlp.keywords["submodules"], "experts"):
            parts.experts = GROUPED
    if config.experimental_attention_variant:
        _add_delta_nets(block, config, vp_stage)
    return block


def olmoe_spec(config, vp_stage=None):
    from megatron.bridge.models.olmoe.olmoe_provider import OLMoESelfAttention

    block = layer_spec(config, vp_stage)
    for spec in block.layer_specs:
        spec.submodules.self_attention.module = OLMoESelfAttention
    return block


def multimodal_without_te():
    """Megatron-Bridge builds Qwen3.5 and its vision tower from Transformer Engine's modules, whatever the settings."""
    from megatron.bridge.models.qwen_vl import qwen35_vl_provider
    from megatron.bridge.models.qwen_vl.modelling_qwen3_vl import model
    from megatron.core.models.vision import vit_layer_specs

    def tower_spec():
        spec = vit_layer_specs.get_vit_layer_with_local_spec()
        spec.submodules.self_attention.submodules.core_attention = Attention
        return spec

    qwen35_vl_provider.Qwen35VLMoEModelProvider.build_language_spec = layer_spec
    model.get_vit_layer_with_transformer_engine_spec, model.TENorm = tower_spec, vit_layer_specs.LNImpl
    model.TEColumnParallelLinear, model.TERowParallelLinear = ColumnParallelLinear, RowParallelLinear


def without_fla():
    """Megatron asks for flash-linear-attention as it builds a delta net, though strict calls none of its kernels."""
    for part in ("common", "gdn"):  # before 0.19 the package was one module
        vars(getattr(gated_delta_net, part, gated_delta_net)).update(
            HAVE_FLA=True, chunk_gated_delta_rule=NotImplemented
        )


def _add_delta_nets(block, config, vp_stage):
    without_fla()
    parts = {"in_proj": ColumnParallelLinear, "out_norm": RMSNorm, "out_proj": RowParallelLinear}
    mixer = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=gated_delta_net.GatedDeltaNetSubmodules(**parts))
    pattern, first = get_linear_attention_pattern(config), get_transformer_layer_offset(config, vp_stage)
    for place, spec in enumerate(block.layer_specs):
        if pattern[first + place]:
            submodules = dataclasses.replace(spec.submodules, self_attention=mixer)
            block.layer_specs[place] = dataclasses.replace(spec, submodules=submodules)
