"""Our method in the real engine: loading, syncing, sleeping, and the gap."""

import pytest
import torch
from engines import cache_tokens, counting_preemptions, engine, sample, sync, worker_of
from helpers import GPU, needs_gpu, routed, same_bits
from learning import gaps, learner, optimizer_step, prompts, random_prompts, stream, with_bf16_cache
from safetensors.torch import load_file, save_file
from tiny import FAMILIES, STRICT_FAMILIES, tiny_model
from truncated import assert_truncation_is_shared, sample_vllm

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.errors import SettingError, SyncError
from nvfp4_plugins.models.layout import find_experts
from nvfp4_plugins.patch_points import missing_patch_points
from nvfp4_plugins.samplers.vllm import patch_points
from nvfp4_plugins.samplers.weights import engine_manifest, expert_stores
from nvfp4_plugins.sync.manifest import Manifest


def assert_same_experts(llm, model, spec):
    stores, layers = expert_stores(worker_of(llm).get_model()), find_experts(model, spec)
    assert [store.layer for store in stores] == list(layers)
    for store in stores:
        inputs = routed(9, model.config.hidden_size, store.experts, 2)
        assert same_bits(store.packed()(*inputs), layers[store.layer][1](*inputs))


def test_the_release_has_every_patch_point():
    assert missing_patch_points(patch_points.every()) == []
    assert missing_patch_points(["vllm.config:VllmConfig.renamed"])


@pytest.mark.parametrize("family", STRICT_FAMILIES)
def test_strict_gap_is_zero_from_a_checkpoint_and_after_a_sync(tmp_path, family):
    layers = 2 + FAMILIES[family].get("first_k_dense_replace", 0)  # one of them in 4 bits, and one in BF16
    model = learner(tmp_path, ExecutionSpec(bf16_last_layers=0.5), family, num_hidden_layers=layers)
    with engine(tmp_path) as llm:  # the spec is the checkpoint's
        for temperature in (1.0, 0.7):
            assert gaps(model, sample(llm, prompts(), 20, temperature), temperature).max() == 0
        if family == "qwen3_moe":
            assert_truncation_is_shared(model, sample_vllm, llm)
        assert optimizer_step(model, lr=0.02) > 0
        assert gaps(model, sample(llm, prompts())).mean() > 0.01
        sync(llm, model)
        assert gaps(model, sample(llm, prompts())).max() == 0


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_the_8_bit_cache_has_the_learners_bits_in_about_half_the_bytes(tmp_path, family):
    """A key takes 64 bytes in BF16, or GLM's 48. Its 32 or 24 codes are padded to 32 bytes, and have a scale."""
    spec = ExecutionSpec.preset("fast")
    model = learner(tmp_path, spec, family)
    # Two layers with two heads, each with a key and a value. The engine's own setting selects the cache.
    small = {"kv_cache_memory_bytes": 640 * 8 * 34, "block_size": 64, "max_model_len": 256}
    with engine(tmp_path, spec.replace(kv_cache="bf16"), kv_cache_dtype="fp8", enable_sleep_mode=GPU, **small) as llm:
        assert cache_tokens(llm) == 640
        if GPU:
            llm.sleep(level=2)
            llm.wake_up()
        sync(llm, model)
        cached = []
        with counting_preemptions(llm) as preemptions:
            samples = sample(llm, random_prompts([60, 120, 58, 125, 62]), 12, 0.7)
        samples += sample(llm, prompts(), 12, 0.7, cached)
        assert preemptions.call_count > 0 and max(cached) >= 128
    assert gaps(model, samples, 0.7).max() == 0
    assert gaps(with_bf16_cache(model), samples, 0.7).median() > 0


@pytest.mark.parametrize(
    ("family", "preset"),
    [
        ("qwen3_moe", "miles"),
        ("mixtral", "default"),
        ("qwen2_moe", "w4a16"),
        ("olmoe", "minite"),
        ("glm4_moe", "default"),
    ],
)
def test_vllms_own_models_hold_the_learners_experts(tmp_path, family, preset):
    spec = ExecutionSpec.preset(preset, alignment="experts", bf16_last_layers=0.4)
    # vLLM's own OLMoE does not clip, and its attention takes few head sizes.
    own = {"olmoe": {"clip_qkv": None}, "glm4_moe": {"head_dim": 32, "n_group": 1, "topk_group": 1}}.get(family, {})
    model = learner(tmp_path, spec, family, num_hidden_layers=3, num_attention_heads=2, num_key_value_heads=1, **own)
    with engine(tmp_path, spec) as llm:
        assert_same_experts(llm, model, spec)
        aligned = gaps(model, sample(llm, prompts())).median()
        optimizer_step(model, lr=0.02)
        assert 0 < aligned < 0.1 < gaps(model, sample(llm, prompts())).median()
        sync(llm, model)
        assert_same_experts(llm, model, spec)
        assert gaps(model, sample(llm, prompts())).median() < 0.1


def assert_broken_updates_stop_requests(llm, model):
    """The first update is cut short while a request runs, and the second comes by vLLM's own `load_weights`."""
    from vllm import SamplingParams

    held, core = worker_of(llm).get_model(), llm.llm_engine
    core.add_request("running", {"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=99, ignore_eos=True))
    core.step()
    llm.apply_model(lambda own: own.nvfp4_updates.receiver.receive(list(stream(model))[:9]))
    (ended,) = core.step()
    assert ended.outputs[0].finish_reason == "error" and not core.has_unfinished_requests()
    with pytest.raises(SyncError, match=r"the last weight update failed: the sync lacks nvfp4\.checksums"):
        sample(llm, prompts())
    held.load_weights({**model.state_dict(), "model.norm.weight": model.model.norm.weight / 0}.items())
    with pytest.raises(SyncError, match=r"model\.norm\.weight holds a NaN"):
        sample(llm, prompts())


@pytest.mark.parametrize("alignment", ["strict", "experts"])
def test_a_synced_engine_equals_a_fresh_load(tmp_path, alignment):
    """On the GPU the graphs are captured before the sync, and the engine sleeps at level 2."""
    spec, asked = ExecutionSpec(alignment=alignment, bf16_last_layers=0.5), prompts()
    model = learner(tmp_path / "old", spec)
    old = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert optimizer_step(model) > 0
    model.save_pretrained(tmp_path / "new")
    with engine(tmp_path / "new", spec) as llm:
        want = sample(llm, asked)
        weights = {name: tensor.clone() for name, tensor in worker_of(llm).get_model().named_parameters()}

    with engine(tmp_path / "old", spec, enable_sleep_mode=GPU) as llm:
        held = worker_of(llm).get_model()
        addresses = [parameter.data_ptr() for parameter in held.parameters()]
        before = sample(llm, asked)
        assert before != want
        # Sleep would lose a tensor that is no parameter or buffer.
        ours = [*expert_stores(held), *(m for m in held.modules() if hasattr(m, "nvfp4_store"))]
        assert not [value for owner in ours for value in vars(owner).values() if isinstance(value, torch.Tensor)]
        if GPU:
            llm.sleep(level=2)
            llm.wake_up()
        for parameter in held.parameters():
            parameter.data.view(torch.uint8).fill_(0x7F)
        sync(llm, model)
        assert all(same_bits(tensor, weights[name]) for name, tensor in held.named_parameters())
        assert sample(llm, asked) == want

        model.load_state_dict(old)
        assert_broken_updates_stop_requests(llm, model)
        sync(llm, model, version=2)
        assert sample(llm, asked) == before
        assert addresses == [parameter.data_ptr() for parameter in held.parameters()]


@needs_gpu
def test_experts_alignment_under_torch_compile(tmp_path):
    spec = ExecutionSpec(alignment="experts")
    model = learner(tmp_path, spec)
    with engine(tmp_path, spec, compilation_config={}) as llm:
        optimizer_step(model, lr=0.02)
        assert gaps(model, sample(llm, prompts())).median() > 0.1
        sync(llm, model)
        assert gaps(model, sample(llm, prompts())).median() < 0.1


@pytest.mark.parametrize("alignment", ["strict", "experts"])
@pytest.mark.parametrize(
    ("missing", "tied", "message"),
    [
        ("model.layers.1.mlp.experts.3.up_proj.weight", False, "up_proj of expert 3 in layer 1"),
        ("model.layers.1.self_attn.k_proj.weight", False, "lack model.layers.1.self_attn.k_proj"),
        (None, True, "set tie_word_embeddings to false"),
    ],
)
def test_a_checkpoint_that_is_not_its_configs_is_refused(tmp_path, alignment, missing, tied, message):
    spec = ExecutionSpec(alignment=alignment)
    model = learner(tmp_path, spec)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if name != missing}, tmp_path / "model.safetensors")
    model.config.tie_word_embeddings = tied
    model.config.save_pretrained(tmp_path)
    if tied and not missing_patch_points(["vllm.config:ModelConfig.maybe_untie_word_embeddings"]):
        # From 0.29 vLLM itself unties a head that the checkpoint holds, so nothing is lost.
        with engine(tmp_path, spec) as llm:
            gap = gaps(model, sample(llm, prompts()))
        assert gap.max() == 0 if alignment == "strict" else gap.median() < 0.1
        return
    with pytest.raises(SyncError, match=message), engine(tmp_path, spec):
        pass


@pytest.mark.parametrize("family", FAMILIES)
def test_vllms_config_classes_give_the_learners_manifest(tmp_path, family):
    from vllm.transformers_utils.config import get_config

    model, spec = tiny_model(family), ExecutionSpec(alignment="experts")
    setattr(model.config, record.KEY, record.make_record(spec))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    ours, theirs = engine_manifest(get_config(tmp_path, False)), Manifest(model, spec)
    assert ours.dense == theirs.dense and ours.layers == theirs.layers


def configured(folder, **arguments):
    from vllm import EngineArgs

    return EngineArgs(str(folder), skip_tokenizer_init=True, **arguments).create_engine_config()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "float16"}, "dtype=float16"),
        ({"enable_lora": True}, "enable_lora"),
        ({"kv_cache_dtype": "nvfp4"}, "strict cannot be met, as kv_cache_dtype=nvfp4"),
        ({"attention_backend": "TRITON_ATTN"}, "strict cannot be met, as attention_backend"),
        ({"block_size": 32}, "strict cannot be met, as block_size=32"),
        ({"compilation_config": {"mode": 3}}, "strict cannot be met, as compilation_config.mode"),
    ],
)
def test_conflicts_are_refused(tmp_path, arguments, message):
    learner(tmp_path, ExecutionSpec(alignment="strict"))
    with pytest.raises(ValueError, match=message):
        configured(tmp_path, quantization="nvfp4_plugins", **arguments)


def test_auto_gives_way_to_a_conflict_and_no_flag_changes_nothing(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    for arguments, alignment in (({}, "strict"), ({"block_size": 32}, "experts")):
        assert configured(tmp_path, quantization="nvfp4_plugins", **arguments).quant_config.spec.alignment == alignment
    learner(tmp_path, ExecutionSpec())
    plain = configured(tmp_path)
    assert plain.quant_config is None and plain.model_config.architectures == ["Qwen3MoeForCausalLM"]
    assert "nvfp4" not in plain.parallel_config.worker_cls


def test_an_8_bit_cache_type_selects_ours_under_strict_and_stays_vllms_otherwise(tmp_path):
    def caches(spec, **arguments):
        overrides = {record.KEY: record.make_record(spec)}
        config = configured(tmp_path, quantization=record.METHOD, hf_overrides=overrides, **arguments)
        return config.quant_config.spec.kv_cache, config.cache_config.cache_dtype

    tiny_model().save_pretrained(tmp_path)
    for dtype in ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_token_head", "int8_per_token_head"):
        assert caches(ExecutionSpec(), kv_cache_dtype=dtype) == ("int8", "auto")
    assert caches(ExecutionSpec(alignment="experts"), kv_cache_dtype="fp8") == ("bf16", "fp8")
    assert caches(ExecutionSpec(), kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=["0"]) == ("bf16", "fp8")
    with pytest.raises(ValueError, match=r"needs strict alignment.* block_size=32 .* or set kv_cache=bf16"):
        caches(ExecutionSpec.preset("fast"), block_size=32)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_of_the_rope_scaling_keeps_the_checkpoints_other_rope_settings(tmp_path, key):
    tiny_model("glm4_moe", rope_theta=1e6, partial_rotary_factor=0.25).save_pretrained(tmp_path)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    for given in (yarn, {**yarn, "rope_theta": 5e5}):
        config = configured(tmp_path, quantization="nvfp4_plugins", hf_overrides={key: dict(given)})
        kept = {"rope_theta": 1e6, "partial_rotary_factor": 0.25}
        assert config.model_config.hf_config.rope_parameters == kept | given


def test_a_dense_model_is_refused(tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path)
    with pytest.raises((SettingError, ValueError), match="no expert layer"):
        configured(tmp_path, quantization="nvfp4_plugins")
