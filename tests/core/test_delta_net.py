"""What is particular to the families with delta nets. `test_families.py` has what they share with the others."""

import copy
import random

import pytest
import torch
from delta_nets import Case
from helpers import relative_error, same_bits
from tiny import QWEN35_35B_WIDTHS, tiny_config, tiny_model

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.decoder import obstacles
from nvfp4_plugins.decoder.blocks import DeltaNet
from nvfp4_plugins.decoder.families import describe
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.ops.delta_net import draft_room
from nvfp4_plugins.plugins.alignment import align
from nvfp4_plugins.samplers import engine_features

STRICT = ExecutionSpec(alignment="strict")


@torch.no_grad()
def test_a_sequence_of_several_chunks_is_the_stock_models():
    """Every token takes all experts, so that no route can flip."""
    model, ids = tiny_model("qwen3_5_moe", torch.float32, num_experts_per_tok=6), torch.randint(331, (1, 200))
    want = model(ids).logits[0, 130:]
    assert relative_error(convert(model, STRICT.unquantized())(ids).logits[0, 130:], want) < 0.02
    model.model.language_model.layers[0].linear_attn.A_log.clamp_(min=-3)  # its heads then forget the first chunk
    assert relative_error(model(ids).logits[0, 130:], want) > 0.05


def test_a_page_is_less_than_twice_the_stock_state():
    (block,) = describe(tiny_config("qwen3_5_moe", **QWEN35_35B_WIDTHS)).body.mixers(DeltaNet)
    stock = 4 * 32 * 128 * 128 + 2 * 3 * 8192
    assert 1 < 2 * block.page_size() / stock < 2


@pytest.mark.parametrize(("depth", "shape"), [(1, (1, 2, 16)), (3, (2, 2, 16)), (8, (1, 1, 128))])
def test_every_draft_that_has_room_can_be_taken_back(depth, shape):
    case, chance = Case([150], *shape, "cpu"), random.Random(depth)

    def steps(room, keeps):
        made, first = [(0, 1, 0)], 1
        while first < 135:
            drafted = min(depth, room(first))
            made.append((first, 1 + (kept := keeps(drafted)), drafted - kept))
            first += 1 + kept
        return made

    assert case.survives_drafts(steps(draft_room, lambda drafted: chance.randint(0, drafted)), depth)
    assert case.survives_drafts(all_wrong := steps(draft_room, lambda drafted: 0), depth)
    assert not case.survives_drafts(steps(lambda first: draft_room(first) + 1, lambda drafted: 0)[:66], depth)
    assert depth == 1 or not case.survives_drafts(all_wrong[:9], depth - 1)


def test_generate_has_the_bits_of_one_pass_and_beam_search_is_refused():
    model, ids = convert(tiny_model("qwen3_5_moe"), STRICT), torch.randint(2, 331, (2, 5))
    made = model.generate(ids, min_new_tokens=3, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert same_bits(torch.stack(made.logits, 1), model(made.sequences).logits[:, 4:-1].float())
    with pytest.raises(SettingError, match="as in beam search"):
        model.generate(ids, max_new_tokens=3, num_beams=2)
    with pytest.raises(NotImplementedError, match="no gradient through"):
        model(ids, past_key_values=model(ids).past_key_values).logits.sum().backward()


def test_images_are_refused_and_the_vision_tower_gets_no_gradient():
    model, ids = convert(tiny_model("qwen3_5_moe"), STRICT), torch.randint(331, (1, 6))
    positions = torch.arange(6).repeat(4, 1, 1)
    logits = model(ids, position_ids=positions).logits
    assert same_bits(logits, model(ids).logits)
    logits.sum().backward()
    assert all((parameter.grad is None) == (".visual." in name) for name, parameter in model.named_parameters())
    positions[2, 0, 3] = 9
    with pytest.raises(SettingError, match="position_ids are an image's"):
        model(ids, position_ids=positions)
    with pytest.raises(SettingError, match="the batch has pixel_values"):
        model(ids, pixel_values=torch.zeros(4, 8))
    stock = convert(copy.deepcopy(model), ExecutionSpec(alignment="experts"))
    assert not any("forward" in vars(module) for module in stock.modules())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"linear_value_head_dim": 32}, "the sizes (16, 32)"),
        ({"layer_types": ["linear_attention"] * 2}, "no layer with full attention"),
    ],
)
def test_other_delta_nets_rule_strict_out(changes, reason):
    assert reason in obstacles.in_config(tiny_config("qwen3_5_moe", **changes))[0]


@pytest.mark.parametrize(
    ("engine", "arguments", "reason"),
    [
        ("sglang", {"enable_hierarchical_cache": True}, "enable_hierarchical_cache=True"),
        ("vllm", {"kv_cache_dtype": "fp8"}, "kv_cache_dtype=fp8"),
    ],
)
def test_what_has_no_cache_for_delta_nets_resolves_to_experts_by_name(engine, arguments, reason):
    assert align(ExecutionSpec(), tiny_config("qwen3_next"), engine_features(engine, {}, {}))[0].alignment == "strict"
    features = engine_features(engine, arguments, {})
    spec, lines = align(ExecutionSpec(), tiny_config("qwen3_next"), features)
    assert spec.alignment == "experts" and f"strict is ruled out, as {reason}" in lines[0]
    assert align(ExecutionSpec(), tiny_config(), features)[0].alignment == "strict"
    with pytest.raises(SettingError, match="set kv_cache=bf16"):
        align(ExecutionSpec.preset("fast"), tiny_config("qwen3_next"), [])
