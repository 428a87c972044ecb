"""The strict decoder on the modules that Transformer Engine's real Python builds. None of its kernels exists here."""

from unittest import mock

import pytest
import te_on_cpu  # Megatron looks for Transformer Engine as it is imported.
import torch

# isort: split
import megatron_layouts
import megatron_models
import megatron_setup
from megatron.core.models.gpt.experimental_attention_variant_module_specs import (
    get_transformer_block_with_experimental_attention_variant_spec as hybrid_spec,
)
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron_layers import without_fla

FUSED = {"moe_grouped_gemm": True, "gradient_accumulation_fusion": True}
LAYOUTS = {
    "qwen3_moe": {"tp": 2, "ep": 2},
    "glm4_moe": {"tp": 2},
    "deepseek_v3": {"tp": 2, "ep": 2},
    "qwen3_next": {"tp": 2, "layernorm_zero_centered_gamma": True},
}


def spec(config):
    return hybrid_spec(config) if config.experimental_attention_variant else get_gpt_decoder_block_spec(config, True)


def gpt_model(twin, config, layers):
    without_fla()
    with mock.patch.object(torch.cuda, "is_available", lambda: True):
        chunk = megatron_models.gpt_model(twin, config, spec)
    kinds = {type(module).__name__ for module in chunk.modules()}
    assert {"TELayerNormColumnParallelLinear", "TERowParallelLinear", "TEColumnParallelGroupedLinear"} <= kinds
    return chunk


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    cases = {family: [{"family": family, **FUSED, **layout}] for family, layout in LAYOUTS.items()}
    with pytest.MonkeyPatch.context() as patch:
        te_on_cpu.install(patch)
        # Or the head would ask for Apex.
        patch.setattr("megatron.core.tensor_parallel.layers._grad_accum_fusion_available", True)
        patch.setattr(megatron_layouts, "gpt_model", gpt_model)
        return megatron_setup.on_ranks(2, tmp_path_factory.mktemp("ranks"), megatron_layouts.compare_on_rank, cases)


@pytest.mark.parametrize("family", LAYOUTS)
def test_two_ranks_have_the_bits_and_the_gradients_of_transformers(two_ranks, family):
    megatron_layouts.check(two_ranks(family))
