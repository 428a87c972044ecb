import copy

import pytest
import torch
import transformers
from helpers import relative_error, routed, same_bits
from tiny import FAMILIES, tiny_config, tiny_model

from nvfp4_plugins import ExecutionSpec, convert, pack_experts, record
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.models.alignment import resolve_alignment
from nvfp4_plugins.models.layout import find_experts, skeleton

SPEC = ExecutionSpec(alignment="experts")
IDS = torch.arange(2, 26).view(2, 12)


@pytest.mark.parametrize("family", FAMILIES)
def test_families_convert_and_train(family):
    model = tiny_model(family)
    stock, names = model(IDS).logits, list(model.state_dict())
    assert relative_error(convert(model, SPEC.unquantized())(IDS).logits, stock) < 0.06
    assert 0.01 < relative_error(convert(model, SPEC)(IDS).logits, stock) < 0.5
    assert list(model.state_dict()) == names
    for _, module in find_experts(model, SPEC).values():
        inputs = routed(5, 64, 6, 2)
        assert same_bits(module(*inputs), pack_experts(module.gate_up_proj, module.down_proj, SPEC)(*inputs))
    model(IDS, labels=IDS).loss.backward()
    assert [name for name, p in model.named_parameters() if not p.grad.any() or not p.grad.isfinite().all()] == []


def test_only_routed_experts_before_the_last_layers_are_quantized():
    model = convert(tiny_model("qwen2_moe", num_hidden_layers=14, mlp_only_layers=[1]), SPEC)
    marks = {name: m.nvfp4_spec.quantized for name, m in model.named_modules() if hasattr(m, "nvfp4_spec")}
    assert marks == {f"model.layers.{i}.mlp.experts": i < 12 for i in range(14) if i != 1}


def test_other_instances_are_untouched():
    model = tiny_model()
    other = copy.deepcopy(model)
    before = other(IDS).logits
    assert not same_bits(convert(model)(IDS).logits, before)
    assert same_bits(other(IDS).logits, before)
    with pytest.raises(SettingError, match="call convert"):
        type(model)(model.config).bfloat16()(IDS)


@pytest.mark.parametrize("alignment", ["experts", "strict"])
def test_checkpoints_stay_ordinary_and_record_the_spec(tmp_path, alignment):
    model, spec = tiny_model(), ExecutionSpec.preset("miles", alignment=alignment)
    convert(model, spec).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)
    assert record.recorded_spec(loaded.config) == spec
    assert not same_bits(loaded(IDS).logits, model(IDS).logits)
    assert same_bits(convert(loaded)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("alignment", ["experts", "strict"])
def test_recompute_gives_the_same_gradients(alignment):
    def gradients(model):
        return torch.autograd.grad(model.train()(IDS, labels=IDS, use_cache=False).loss, list(model.parameters()))

    model = convert(tiny_model(), ExecutionSpec(alignment=alignment))
    want = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert all(map(same_bits, gradients(model), want))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {}, "no layer to convert"),
        ("gpt_oss", {"num_local_experts": 4}, "has biases"),
        ("qwen3_moe", {"hidden_act": "gelu"}, "not SiLU"),
        ("qwen3_moe", {"moe_intermediate_size": 40}, "intermediate size is 40"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, "already quantized"),
        ("qwen3_moe", {"num_hidden_layers": 7, "mlp_only_layers": list(range(6))}, "leaves no expert layer"),
    ],
)
def test_other_layouts_are_refused_with_the_reason(family, changes, message):
    with pytest.raises(SettingError, match=message):
        convert(skeleton(tiny_config(family, **changes)), SPEC)


def test_fp16_is_refused():
    with pytest.raises(SettingError, match="FP16"):
        convert(tiny_model(dtype=torch.float16))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (tiny_config("olmoe"), "the model is olmoe"),
        (tiny_config("mixtral", sliding_window=16), "sliding window"),
        (tiny_config(head_dim=48), "head size is 48"),
        (tiny_config(attention_dropout=0.1), "attention_dropout"),
        (tiny_config(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), "RoPE is dynamic"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_auto_says_why_it_is_not_strict_and_strict_is_refused(config, reason):
    spec, line = resolve_alignment(ExecutionSpec(), config)
    assert spec.alignment == "experts" and reason in line
    with pytest.raises(SettingError, match=reason):
        resolve_alignment(ExecutionSpec(alignment="strict"), config)
