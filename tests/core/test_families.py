"""Every family in the registry against stock transformers in FP32. A gap of zero does not show a model to be right."""

import copy
import dataclasses
import functools
import inspect

import pytest
import torch
from helpers import ROOT, relative_error, same_bits
from paged import Paged, sampler_of
from tiny import DESCRIBED, HYBRID_FAMILIES, tiny_config, tiny_model

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.decoder import obstacles
from nvfp4_plugins.decoder.blocks import Block
from nvfp4_plugins.decoder.families import FAMILIES, describe
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.models.layout import expert_modules

UNQUANTIZED = ExecutionSpec(alignment="strict").unquantized()
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
# Beside the tiny models' own, these switch on every optional feature of a family.
FEATURES = {
    "qwen3_moe": {"attention_bias": True, "mlp_only_layers": [0], "head_dim": 48, "rope_parameters": YARN},
    "qwen2_moe": {"norm_topk_prob": True, "decoder_sparse_step": 2},
    "glm4_moe": {"use_qk_norm": True, "n_shared_experts": 2, "n_routed_experts": 12, "num_experts_per_tok": 3},
    "qwen3_next": {"attention_bias": True, "mlp_only_layers": [0], "linear_conv_kernel_dim": 3},
    "deepseek_v3": {
        "attention_bias": True,
        "rope_parameters": {**YARN, "mscale": 0.5, "mscale_all_dim": 1.0},
        **{"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "n_shared_experts": 2},
    },
    "glm4_moe_lite": {"q_lora_rank": None, "rope_interleave": False},
    "olmoe": {"attention_bias": True, "norm_topk_prob": True},
    "granitemoe": {"attention_bias": True, "attention_multiplier": 0.5, "embedding_multiplier": 2.0},
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def run(model, ids):
    """The logits, and each token's experts in each layer."""
    routes = []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: routes.append(inputs[1].sort().values.view(len(ids), -1)))
        for _, module in expert_modules(model).values()
    ]
    logits = model(ids, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return logits, torch.cat(routes, 1)


@functools.cache
def case(family):
    torch.manual_seed(0)
    model = tiny_model(family, **copy.deepcopy(FEATURES.get(family, {})))
    exact, ids = copy.deepcopy(model).float(), torch.randint(2, 331, (48, 6))
    return model, exact, ids, *run(exact, ids)


def text_parameters(model):
    return {name: parameter for name, parameter in model.named_parameters() if ".visual." not in name}


def assert_is_stock(family):
    """Rounding to BF16 flips a few close routes, so only the sequences that route as in FP32 are compared."""
    model, exact, ids, want, want_routes = case(family)
    ours = convert(copy.deepcopy(model), UNQUANTIZED)
    got, routes = run(ours, ids)
    alike = (routes == want_routes).all(1)
    assert alike.float().mean() > 0.6
    assert relative_error(got[alike], want[alike]) < 0.02
    assert same_bits(Paged(sampler_of(ours), ids).whole(), got)

    direction = torch.randn_like(want) * alike[:, None, None]
    gradients = (
        torch.autograd.grad(logits, list(text_parameters(side).values()), direction.to(logits), retain_graph=True)
        for side, logits in ((ours, got), (exact, want))
    )
    usual = 0.1 if family in HYBRID_FAMILIES else 0.05  # a delta net's norm magnifies the rounding of small outputs
    for name, got, want in zip(text_parameters(ours), *gradients, strict=True):
        # Softmax ignores what a key's bias adds, but for RoPE, and a clip's gradient jumps at its edge.
        assert relative_error(got, want) < (0.15 if "k_proj.bias" in name or family == "olmoe" else usual), name


@each_family
def test_a_family_is_the_stock_model_forward_and_backward(family):
    assert_is_stock(family)


def features(description):
    """(kind of block, field) for each field that is not at its default somewhere."""
    found = {
        (type(block), field.name)
        for _, block in description.walk()
        for field in dataclasses.fields(block)
        if field.default is not dataclasses.MISSING and getattr(block, field.name) != field.default
    }
    return sorted(found, key=str)


def without(value, kind, name):
    if isinstance(value, tuple) and all(isinstance(part, Block) for part in value):
        return tuple(without(part, kind, name) for part in value)
    if not isinstance(value, Block):
        return value
    fields = {key: without(part, kind, name) for key, part in vars(value).items() if (type(value), key) != (kind, name)}
    return type(value)(**fields)


@each_family
def test_without_any_one_feature_it_is_not(family, monkeypatch):
    whole, removable = FAMILIES[family], features(describe(case(family)[0].config))
    assert removable
    for kind, name in removable:
        monkeypatch.setitem(FAMILIES, family, lambda config: without(whole(config), kind, name))  # noqa: B023
        # A feature with a module or a tensor of its own is missed by name. Without gates, shapes do not fit.
        with pytest.raises(RuntimeError if name == "gated" else (AssertionError, SettingError)):
            assert_is_stock(family)


def test_the_tests_cover_the_registry_and_every_feature_of_the_blocks():
    assert set(DESCRIBED) == set(FAMILIES)
    configs = (tiny_config(family, **copy.deepcopy(FEATURES.get(family, {}))) for family in FAMILIES)
    covered = {feature for config in configs for feature in features(describe(config))}
    optional = {
        (kind, field.name)
        for kind in Block.__subclasses__()
        for field in dataclasses.fields(kind)
        if field.default is not dataclasses.MISSING
    }
    assert covered == optional


def _subclass_the_norm(model):
    norm = model.model.norm
    norm.__class__ = type(type(norm).__name__, (type(norm),), {})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.model.layers[1].add_module("extra", torch.nn.Dropout()), "module model.layers.1.extra"),
        (lambda m: setattr(m.lm_head, "bias", torch.nn.Parameter(torch.ones(331))), "tensor lm_head.bias"),
        (lambda m: m.model.layers[0].mlp.gate.register_buffer("shift", torch.ones(6)), "mlp.gate.shift"),
        (lambda m: delattr(m.model.layers[0].self_attn, "q_norm"), "lacks the module model.layers.0.self_attn.q_norm"),
        (lambda m: setattr(m.model.norm, "forward", lambda x: x), "model.norm had its forward replaced"),
        (lambda m: setattr(m.config, "num_key_value_heads", 4), "config gives model.layers.0.self_attn.k_proj.weight"),
        (_subclass_the_norm, "model.norm is a .*Qwen3MoeRMSNorm, which strict does not compute"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_described_rules_strict_out_by_name(change, reason, capsys):
    change(model := tiny_model())
    with pytest.raises(SettingError, match=reason):
        convert(model, ExecutionSpec(alignment="strict"))
    assert convert(model).config.nvfp4["spec"]["alignment"] == "experts"
    assert "strict is ruled out" in capsys.readouterr().err


def test_a_config_field_that_no_description_reads_must_have_its_default():
    @dataclasses.dataclass(init=False)
    class Later(type(tiny_config("mixtral"))):
        attention_softcap: float | None = None

    (config := tiny_config("mixtral")).__class__ = Later
    assert obstacles.in_config(config) == []
    config.attention_softcap = 50.0
    assert obstacles.in_config(config) == ["the model has attention_softcap=50.0, which strict does not compute"]


def test_the_docs_show_olmoes_file_as_it_is():
    assert inspect.getsource(inspect.getmodule(FAMILIES["olmoe"])) in (ROOT / "docs/families.md").read_text()
