"""verl's real Megatron engine and Megatron-Bridge: scoring, routing replay, updates, the export and checkpoints."""

import importlib
import runpy

import megatron_setup
import pytest
import torch
from helpers import GPU, ROOT, needs_gpu
from megatron_engines import SEQUENCES, export, export_own_experts, observe
from runs import ACTOR
from tiny import tiny_model

ENGINE = f"{ACTOR}.megatron"
RECOMPUTE = [
    f"{ENGINE}.override_transformer_config.recompute_{setting}"
    for setting in ("granularity=full", "method=uniform", "num_layers=1")
]
OVERLAP = [f"+{ENGINE}.override_ddp_config.overlap_{what}=True" for what in ("grad_reduce", "param_gather")]
ONE_RANK = {"alone": [*RECOMPUTE, f"{ENGINE}.param_offload=True"]}
TWO_RANKS = {
    "experts": [f"{ENGINE}.expert_model_parallel_size=2", *RECOMPUTE],
    "pipeline": [f"{ENGINE}.pipeline_model_parallel_size=2", f"{ENGINE}.virtual_pipeline_model_parallel_size=2"],
    "tensor": [
        f"{ENGINE}.{kind}_parallel_size={n}"
        for kind, n in (("tensor_model", 2), ("expert_model", 2), ("expert_tensor", 1))
    ],
    "overlap": [*OVERLAP, f"{ENGINE}.use_distributed_optimizer=True"],
}
if GPU:
    # Gloo cannot send a GPU's tensors from stage to stage, and the suite has little time.
    TWO_RANKS = {"experts": TWO_RANKS["experts"]}


def run(size, folder, cases, function=observe, **model):
    torch.manual_seed(0)
    tiny_model(**model or {"num_experts": 4, "head_dim": 16}, num_hidden_layers=4, vocab_size=32).save_pretrained(
        folder / "model"
    )
    runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")["write_tokenizer"](folder / "model")
    if not GPU:
        for module in ("verl.workers.engine_workers", "verl.models.mcore.bridge"):
            importlib.import_module(module)  # once, for the ranks to inherit
    return megatron_setup.on_ranks(size, folder, function, cases)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run(2, tmp_path_factory.mktemp("ranks"), TWO_RANKS)


def check(seen):
    print(seen)
    assert seen["the sampler's bits"] == 1 and seen["a stale sampler's bits"] < 0.5
    # Attention and norms are Megatron's own, so a gap to transformers remains.
    assert seen["gap"] < seen["gap to BF16"] and seen["gap"] < 0.3 * seen["gap on other routes"]
    assert seen["holds the first weights"] and seen["holds the trained weights"] and not seen["holds stale weights"]
    assert seen["gain"] > 0.1 and seen["changed"] == 1
    assert seen["clipped"][0] == 0 < seen["clipped"][1] and seen["first update"] == SEQUENCES * seen["replicas"]
    assert seen["record"] and seen["resumes"]


@needs_gpu
def test_one_rank(tmp_path):
    check(*run(1, tmp_path, ONE_RANK)("alone"))


@pytest.mark.parametrize("layout", TWO_RANKS)
def test_two_ranks(two_ranks, layout):
    for seen in two_ranks(layout):
        check(seen)


@pytest.mark.skipif(GPU, reason="needs a pipeline")
def test_every_stage_finds_its_layers_specs(two_ranks):
    """The last layer alone stays in BF16, and neither layout changes a sum's order."""
    assert two_ranks("pipeline")[0]["gap"] == two_ranks("experts")[0]["gap"] == two_ranks("overlap")[0]["gap"]


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs a pipeline")
def test_a_model_with_a_dense_layer_shared_experts_and_a_routing_bias(tmp_path):
    grouped = f"++{ENGINE}.override_transformer_config.moe_grouped_gemm=True"  # Bridge maps no others for it
    stages = {"stages": [f"{ENGINE}.pipeline_model_parallel_size=2", grouped]}
    assert run(2, tmp_path, stages, export, family="glm4_moe", attention_bias=True)("stages") == [[True, 1]] * 2


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs a pipeline")
def test_only_the_experts_that_the_sampler_ranks_hold_cross_stages(tmp_path):
    """Ranks 0 and 2 are one pipeline. They feed the same rank of two samplers, or two of one sampler's four ranks."""
    results = run(4, tmp_path, {"two samplers": [2], "one sampler": [4]}, export_own_experts)
    assert results("two samplers") == results("one sampler") == [[True, 0.5]] * 4
