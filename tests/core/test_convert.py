import copy
import pickle

import pytest
import torch
import transformers
from helpers import relative_error, routed, same_bits
from tiny import FAMILIES, tiny_config, tiny_model

from nvfp4_plugins import ExecutionSpec, convert, pack_experts, record
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.models.alignment import resolve_alignment
from nvfp4_plugins.models.convert import restore
from nvfp4_plugins.models.experts import operands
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
        assert same_bits(module(*inputs), pack_experts(*operands(module, SPEC))(*inputs))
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
        ("nemotron_h", {}, "has no gate projection"),
        ("qwen3_moe", {"hidden_act": "gelu"}, "not SiLU"),
        ("qwen3_moe", {"moe_intermediate_size": 40}, "intermediate size is 40"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, "already quantized.*`nvfp4 dequantize"),
        ("qwen3_moe", {"num_hidden_layers": 7, "mlp_only_layers": list(range(6))}, "leaves no expert layer"),
    ],
)
def test_other_layouts_are_refused_with_the_reason(family, changes, message):
    with pytest.raises(SettingError, match=message):
        convert(skeleton(tiny_config(family, **changes)), SPEC)


@pytest.mark.parametrize(
    ("family", "alignment", "reason"),
    [("minimax_m2", "auto", "the model is minimax_m2"), ("qwen3_moe", "experts", "alignment=experts is set")],
)
def test_the_8_bit_cache_is_refused_without_strict(family, alignment, reason):
    with pytest.raises(SettingError, match=f"needs strict alignment.* {reason}.* or set kv_cache=bf16"):
        convert(tiny_model(family), ExecutionSpec.preset("fast", alignment=alignment))


def test_the_8_bit_cache_is_refused_for_latent_attention():
    with pytest.raises(SettingError, match="not for models with latent attention: set kv_cache=bf16"):
        convert(tiny_model("glm4_moe_lite"), ExecutionSpec.preset("fast"))


def test_fp16_is_refused():
    with pytest.raises(SettingError, match="FP16"):
        convert(tiny_model(dtype=torch.float16))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (tiny_config("minimax_m2"), "the model is minimax_m2"),
        (tiny_config("deepseek_v3", kv_lora_rank=1024), "kv_lora_rank=1024"),
        (tiny_config("deepseek_v3", num_key_value_heads=2), "2 KV heads"),
        (tiny_config("deepseek_v3", scoring_func="softmax"), "scoring_func=softmax"),
        (tiny_config("gpt_oss", sliding_window=None), "have no sliding_window"),
        (tiny_config("mixtral", sliding_window=16), "sliding window"),
        (tiny_config(head_dim=20), "head size is 20"),
        (tiny_config(is_causal=False), "is_causal=False"),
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


def test_an_adapter_is_never_dropped():
    class Adapted(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base

        def forward(self, x):
            return self.base(x) * 2

    def adapt(model):
        attention = model.model.layers[0].self_attn
        attention.v_proj = Adapted(attention.v_proj)
        return model

    model, strict = tiny_model(), ExecutionSpec(alignment="strict")
    with pytest.raises(SettingError, match=r"v_proj is a .*Adapted"):
        convert(adapt(copy.deepcopy(model)), strict)
    with pytest.raises(SettingError, match=r"v_proj became a .*Adapted"):
        adapt(convert(copy.deepcopy(model), strict))(IDS)
    want = adapt(copy.deepcopy(model))(IDS).logits
    assert relative_error(convert(adapt(model), ExecutionSpec().unquantized())(IDS).logits, want) < 0.06


def test_a_model_may_be_converted_on_the_meta_device():
    model = tiny_model("glm4_moe")
    early = convert(skeleton(model.config)).to_empty(device="cpu").eval()
    early.load_state_dict(model.state_dict())
    assert same_bits(early(IDS).logits, convert(model)(IDS).logits)


def test_resizing_pickling_and_copying_keep_the_strict_bits():
    model = tiny_model(dtype=torch.float32)
    resized = convert(copy.deepcopy(model))
    for each in (model, resized):
        torch.manual_seed(0)
        each.resize_token_embeddings(400, mean_resizing=False)
    want = convert(model)(IDS).logits
    assert want.shape[-1] == 400 and same_bits(resized(IDS).logits, want)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert same_bits(twin(IDS).logits, want)
        twin.model.norm.weight.data += 1
        assert not same_bits(twin(IDS).logits, want) and same_bits(model(IDS).logits, want)


@torch.no_grad()
def test_torch_compile_leaves_the_strict_operations_alone():
    def backend(graph, inputs):
        traced.extend(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    model, traced = convert(tiny_model()), []
    assert same_bits(torch.compile(model, backend=backend)(IDS).logits, model(IDS).logits)
    assert all("getitem" in name for name in traced), traced


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_jump_in_the_positions_means_what_it_means_to_transformers(use_cache):
    model, positions = tiny_model(num_experts_per_tok=6), torch.tensor([[*range(6), *range(50, 56)]] * 2)
    want, other = (model(IDS, position_ids=positions, use_cache=cache).logits for cache in (use_cache, not use_cache))
    got = convert(model, ExecutionSpec().unquantized())(IDS, position_ids=positions, use_cache=use_cache).logits
    assert relative_error(got, want) < 0.03 < relative_error(got, other)


def test_generate_and_the_base_model_alone_run_strictly():
    model = tiny_model("olmoe")
    body = convert(copy.deepcopy(model.model), ExecutionSpec(alignment="strict"))
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = convert(model).generate(IDS, **settings)
    assert same_bits(torch.stack(output.logits, 1), model(output.sequences).logits[:, -4:-1].float())
    assert same_bits(body(IDS).last_hidden_state, model(IDS, output_hidden_states=True).hidden_states[-1])


@pytest.mark.parametrize("alignment", ["strict", "experts"])
@pytest.mark.parametrize("change", ["set", "build", "restore"])
def test_experts_that_the_config_sends_back_to_transformers_do_not_run_in_bf16(alignment, change):
    model, ids = convert(tiny_model(), ExecutionSpec(alignment=alignment)), torch.randint(331, (1, 9))
    want, build = model(ids).logits, type(model)._from_config
    twin = build(model.config)  # as trainers do when they save
    assert torch.equal(model(ids).logits, want)
    if change == "set":
        model.set_experts_implementation("eager")
    elif change == "build":
        build(model.config, experts_implementation="eager")
    else:
        restore(convert(twin))
    with pytest.raises(SettingError, match=r"would run in BF16.*convert\(model, spec\)"):
        model(ids)
    assert torch.equal(convert(model, ExecutionSpec(alignment=alignment))(ids).logits, want)
    restore(model)
    assert not torch.equal(model(ids).logits, want)
