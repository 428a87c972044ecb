"""Strict alignment in verl's real Megatron engine, on the weights as Megatron-Bridge lays them out."""

import importlib
import runpy

import megatron_setup
import pytest
import torch
from helpers import GPU, ROOT
from megatron_strict_engine import observe_strict
from runs import ACTOR, MODEL, ROLLOUT
from tiny import tiny_model

from nvfp4_plugins.learners.megatron.settings import STRICT_FAMILIES

ENGINE = f"{ACTOR}.megatron"
OVERRIDE = f"++{ENGINE}.override_transformer_config"
RECOMPUTE = [f"{OVERRIDE}.recompute_{setting}" for setting in ("granularity=full", "method=uniform", "num_layers=1")]
OVERLAP = [f"+{ENGINE}.override_ddp_config.overlap_{what}=True" for what in ("grad_reduce", "param_gather")]
TENSOR = [f"{ENGINE}.tensor_model_parallel_size=2", f"{ENGINE}.expert_tensor_parallel_size=1"]
EXPERTS, STAGES = f"{ENGINE}.expert_model_parallel_size=2", f"{ENGINE}.pipeline_model_parallel_size=2"
GROUPED = f"{OVERRIDE}.moe_grouped_gemm=True"
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
MODELS = {
    "qwen3_moe": {"head_dim": 16},
    "glm4_moe": {},
    "olmoe": {"num_key_value_heads": 4},
    "deepseek_v3": {},
    "glm4_moe_lite": {},
    "qwen3_next": HYBRID,
    # Padding counts in the router's losses, and would give the norms an embedding of zeros.
    "qwen3_5_moe": {**HYBRID, "pad_token_id": None},
    "qwen3_5_moe_text": HYBRID,
}
LAYOUTS = {
    "tensor and experts": [
        "qwen3_moe",
        *TENSOR,
        EXPERTS,
        *RECOMPUTE,
        f"{MODEL}.use_fused_kernels=True",
        f"{ROLLOUT}.top_p=0.9",
        f"+{MODEL}.override_config.rms_norm_eps=0.1",  # which reaches neither Bridge nor the sampler
    ],
}
MORE = {
    "overlap": ["qwen3_moe", *OVERLAP, *RECOMPUTE, f"{ENGINE}.param_offload=True"],
    "context": ["qwen3_moe", f"{ENGINE}.context_parallel_size=2", f"{ENGINE}.param_offload=True"],
    "virtual stages": ["qwen3_moe", STAGES, f"{ENGINE}.virtual_pipeline_model_parallel_size=2", *RECOMPUTE],
    "glm4_moe": ["glm4_moe", *TENSOR, GROUPED, f"{OVERRIDE}.moe_router_bias_update_rate=0.01"],
    "olmoe": ["olmoe", *TENSOR, GROUPED, f"{OVERRIDE}.transformer_layer_spec._target_=megatron_layers.olmoe_spec"],
    "deepseek_v3": ["deepseek_v3", *TENSOR, EXPERTS, *RECOMPUTE],
    "glm4_moe_lite": ["glm4_moe_lite", STAGES],
    "multimodal": ["qwen3_5_moe", *TENSOR, GROUPED, f"{OVERRIDE}.moe_z_loss_coeff=1e-6"],
    "multimodal, context": ["qwen3_5_moe", f"{ENGINE}.context_parallel_size=2", GROUPED],
    "qwen3_next": ["qwen3_next", *TENSOR, EXPERTS],
    "qwen3_5_moe_text": ["qwen3_5_moe_text", *TENSOR, GROUPED, f"{ENGINE}.use_remove_padding=False"],
}


def run(folder, cases):
    for family in {family for family, *_ in cases.values()}:
        torch.manual_seed(0)
        tiny_model(family, **MODELS[family], num_hidden_layers=4, vocab_size=32).save_pretrained(folder / family)
        runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")["write_tokenizer"](folder / family)
    if not GPU:
        for module in ("verl.workers.engine_workers", "verl.models.mcore.bridge"):
            importlib.import_module(module)  # once, for the ranks to inherit
    return megatron_setup.on_ranks(2, folder, observe_strict, cases)


@pytest.fixture(scope="module")
def two_ranks(request, tmp_path_factory):
    return run(tmp_path_factory.mktemp("ranks"), megatron_setup.selected(request, LAYOUTS | MORE))


@pytest.mark.parametrize("layout", [*LAYOUTS, *(pytest.param(name, marks=pytest.mark.extended) for name in MORE)])
def test_two_ranks(two_ranks, layout):
    print(ranks := two_ranks(layout))
    norms = [norm for seen in ranks if (norm := seen.pop("gradient norm"))]
    assert norms and norms == pytest.approx([1] * len(norms), abs=0.005)
    for seen in ranks:
        assert seen.pop("gain") > 0.05 and all(seen.values())


def test_every_strict_family_is_tested():
    assert {family for family, *_ in MORE.values()} == set(STRICT_FAMILIES)
