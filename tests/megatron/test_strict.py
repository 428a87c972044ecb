"""The strict decoder in megatron-core's real `GPTModel`, DDP and schedules, against our transformers binding."""

import megatron_setup
import pytest
from helpers import GPU
from megatron_layouts import check, compare_on_rank, forget_losses, forget_sums, nudge, twin_model
from megatron_models import gpt_model, install, transformer_config
from megatron_moe import alone

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.errors import SettingError

FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
FIRST = {**FULL, "recompute_method": "block"}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
LOSSES = {"moe_z_loss_coeff": 20.0, "moe_aux_loss_coeff": 100.0, "moe_router_load_balancing_type": "aux_loss"}
"""Large enough to show beside the test's own loss, which is a sum over tokens."""
EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
ONE_RANK = {
    "plain": {},
    "recomputed": {**FULL, "recompute_num_layers": 2, "spec": {"bf16_last_layers": 0.5}},
    "padded, with an 8-bit cache": {**SELECTIVE, "packed": False, "spec": {"kv_cache": "int8"}},
    "glm4_moe": {"family": "glm4_moe", **FIRST},
    "qwen3_next": {"family": "qwen3_next"},
    "deepseek_v3": {"family": "deepseek_v3", **FULL},
    "router losses": {**LOSSES, **FULL},
}
TWO_RANKS = {
    "tensor": {"tp": 2, **FULL},
    "experts": {"ep": 2, **FULL},
    "context": {"cp": 2},
    "pipeline, tied": {"pp": 2, "model": {"tie_word_embeddings": True}, **FULL},
    "glm4_moe": {"family": "glm4_moe", "tp": 2, "ep": 2},
    "a rank without rows": {
        "family": "glm4_moe",
        "ep": 2,
        "model": {"crowded": True, "n_group": 1, "topk_group": 1},
        **FULL,
    },
    "router weight before FC2": {"ep": 2, "spec": {"router_weight": "before_fc2"}},
    "original operands": {"ep": 2, "spec": {"backward": "original"}},
    "qwen3_next": {"family": "qwen3_next", "tp": 2},
    "deepseek_v3": {"family": "deepseek_v3", "tp": 2, **FULL},
    "qwen3_5, padded": {"family": "qwen3_5_moe_text", "cp": 2, "packed": False},
}
FOUR_RANKS = {
    "tensor and context": {"tp": 2, "cp": 2, "ep": 2, "model": EIGHT_HEADS, **FULL},
    "tensor and context, repeated KV heads": {"tp": 2, "cp": 2, "ep": 2, **FULL},
    "glm4_moe_lite": {"family": "glm4_moe_lite", "cp": 2, "pp": 2},
    "pipeline and experts": {"pp": 2, "ep": 2},
    "more ranks than KV heads, padded": {"tp": 4, "packed": False, "model": {"num_experts": 8}, "ep": 4},
}
if GPU:  # where each further family would compile its own kernels
    ONE_RANK = {name: ONE_RANK[name] for name in ("plain", "recomputed", "router losses")}
    TWO_RANKS = {name: TWO_RANKS[name] for name in ("tensor", "experts", "context")}


def run(size, factory, cases):
    cases = {name: [settings] for name, settings in cases.items()}
    return megatron_setup.on_ranks(size, factory.mktemp("ranks"), compare_on_rank, cases, nccl=True)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return run(
        1, tmp_path_factory, ONE_RANK | {"control": {"fault": nudge}, "no losses": {**LOSSES, "fault": forget_losses}}
    )


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run(2, tmp_path_factory, TWO_RANKS | {"control": {"tp": 2, "fault": forget_sums}})


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    return run(4, tmp_path_factory, FOUR_RANKS)


@pytest.mark.parametrize("case", ONE_RANK)
def test_one_rank(one_rank, case):
    check(one_rank(case))


def test_one_rank_shows_a_last_bit_and_a_missing_loss(one_rank):
    assert not any(one_rank("control")[0]["equal"]) and one_rank("no losses")[0]["error"] > 0.1


@pytest.mark.parametrize("layout", TWO_RANKS)
def test_two_ranks(two_ranks, layout):
    check(two_ranks(layout))


def test_two_ranks_show_a_missing_sum(two_ranks):
    assert all(all(seen["equal"]) and seen["worst"][0] > 0.3 for seen in two_ranks("control"))


@pytest.mark.extended
@pytest.mark.parametrize("layout", FOUR_RANKS)
def test_four_ranks(four_ranks, layout):
    check(four_ranks(layout))


@pytest.mark.parametrize(
    ("described", "fields", "message"),
    [
        ({"attention_bias": True}, {}, "lacks decoder.layers.0.self_attention.linear_qkv.bias"),
        ({"head_dim": 16}, {}, r"linear_qkv.weight of \(256, 64\) where config.json gives \(128, 64\)"),
        ({"moe_intermediate_size": 64}, {}, "has experts of"),
        ({"num_hidden_layers": 3}, {}, "has 2 layers"),
        ({"mlp_only_layers": [0]}, {}, "lacks decoder.layers.0.mlp.linear_fc1.weight"),
        ({}, {"hidden_dropout": 0.1}, "hidden_dropout=0.1"),
    ],
)
def test_a_model_that_is_not_the_described_one_is_refused(described, fields, message):
    with alone():
        twin = twin_model("qwen3_moe")
        chunk = gpt_model(twin, transformer_config(twin.config, **fields))
        with pytest.raises(SettingError, match=f"{message}.*alignment=experts"):
            install(chunk, twin_model("qwen3_moe", **described).config, ExecutionSpec())


def test_a_parameter_that_strict_would_leave_out_is_refused():
    with alone():
        twin = twin_model("glm4_moe")
        chunk = gpt_model(twin, transformer_config(twin.config))
        with pytest.raises(SettingError, match=r"has decoder\.layers\.0\.self_attention\.linear_qkv\.bias, which"):
            install(chunk, twin_model("glm4_moe", attention_bias=False).config, ExecutionSpec())


def test_experts_whose_gradients_would_stay_on_their_rank_are_refused():
    """As megatron-core 0.18 builds them under tensor parallelism alone."""
    with alone():
        twin = twin_model("qwen3_moe")
        chunk = gpt_model(twin, config := transformer_config(twin.config))
        config.tensor_model_parallel_size, config.sequence_parallel = 2, True
        with pytest.raises(SettingError, match="over 2 tensor-parallel ranks: set expert_model_parallel_size"):
            install(chunk, twin.config, ExecutionSpec())
