"""Our method in real SGLang: loading, its update endpoints, several ranks, and the gap."""

import json

import pytest
import torch
import transformers
from helpers import DEVICE, GPU
from learning import gaps, learner, optimizer_step, prompts, stream, with_bf16_cache
from releases import RELEASES, learners_config, write_config
from safetensors.torch import load_file
from sglang_engines import SESSIONS, engine, other_models, reload, resolved, sample, sleep_and_wake, update
from tiny import COMMON, DEEPSEEK_YARN, HYBRID
from truncated import assert_truncation_is_shared, sample_sglang

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.decoder.families import describe
from nvfp4_plugins.models.layout import transformers_config
from nvfp4_plugins.standins.environment import SGLANG_ARGUMENTS

STRICT, EXPERTS = (ExecutionSpec(alignment=level, bf16_last_layers=0.5) for level in ("strict", "experts"))
# On the CPU, stock SGLang would pad this width to a multiple of 32 for each rank.
NARROW = {"vocab_size": 332, "moe_intermediate_size": 48}
on_cpu = pytest.mark.skipif(GPU, reason="needs two ranks, or SGLang's kernel library")


def checkpoint(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors", device=str(DEVICE))


def assert_refuses_to_sample(started, message):
    with pytest.raises(ValueError, match=message):
        sample(started, [[5, 6]])


def assert_bad_updates_are_loud(started, model, folder):
    plain, packed = checkpoint(model, folder), list(stream(model))
    typo = "model.layers.0.mlp.experts.3.up_prj.weight"
    assert update(started, [(typo, torch.ones(2, 2))]) == f"the sampler does not know the tensor {typo}"
    assert_refuses_to_sample(started, typo)
    assert f"the sync lacks {packed[3][0]}" in update(started, packed[:3] + packed[4:])
    assert update(started, plain.items()) is None
    sample(started, [[5, 6]])

    last = "model.layers.1.self_attn.k_proj.weight"
    error = update(started, [item for item in plain.items() if item[0] != last])
    assert last in error if SESSIONS else error is None
    assert_refuses_to_sample(started, f"the weights lack {last}")
    assert update(started, [(last, plain[last])]) is None


def test_strict_gap_is_zero_from_a_checkpoint_and_after_every_kind_of_update(tmp_path):
    model = learner(tmp_path / "first", STRICT)
    with engine(tmp_path / "first") as started:  # the spec is the checkpoint's
        for temperature in (1.0, 0.7):
            assert gaps(model, sample(started, prompts(), 20, temperature), temperature).max() == 0
        assert_truncation_is_shared(model, sample_sglang, started)

        def stepped():
            assert optimizer_step(model) > 0
            assert gaps(model, sample(started, prompts())).mean() > 0.01
            return model

        packed = list(stream(stepped(), version=7, max_bytes=5000))
        sleep_and_wake(started)
        assert update(started, packed[:5], packed[5:]) is None
        assert gaps(model, sample(started, prompts(), 70)).max() == 0
        assert started.get_weights_by_name("nvfp4.version") == [7]

        assert_bad_updates_are_loud(started, stepped(), tmp_path / "second")
        assert gaps(model, sample(started, prompts())).max() == 0

        stepped().save_pretrained(tmp_path / "third")
        assert reload(started, tmp_path / "third") is None
        assert gaps(model, sample(started, prompts())).max() == 0


@pytest.mark.skipif(not GPU, reason="only a GPU's memory is released")
def test_an_engine_goes_to_sleep_while_the_gpu_is_busy(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_DISABLED_MODEL_ARCHS", other_models("qwen3_moe"))
    from one_gpu_sglang import run_scheduler_on_a_busy_gpu
    from sglang.srt.entrypoints.engine import Engine

    monkeypatch.setattr(Engine, "run_scheduler_process_func", staticmethod(run_scheduler_on_a_busy_gpu))
    model = learner(tmp_path, STRICT)
    with engine(tmp_path) as started:
        sleep_and_wake(started)
        assert update(started, stream(model)) is None
        assert gaps(model, sample(started, prompts())).max() == 0


def test_the_8_bit_cache_has_the_learners_bits_in_about_half_the_bytes(tmp_path):
    """With GLM, whose heads of 32 values take 64 bytes in BF16. The engine's own setting selects the cache."""
    model = learner(tmp_path, STRICT.replace(kv_cache="int8"), "glm4_moe", num_hidden_layers=3, head_dim=32)
    with engine(tmp_path, STRICT, kv_cache_dtype="fp8_e4m3", max_total_tokens=65536) as started:
        (state,) = started.get_server_info()["internal_states"]
        # In GiB, for three layers with two heads, each with a key and a value.
        assert state["memory_usage"]["kvcache"] == pytest.approx(65536 * 12 * 34 / 2**30, abs=0.006)
        assert gaps(model, sample(started, prompts(), 20)).max() == 0
        optimizer_step(model)
        assert gaps(model, sample(started, prompts())).mean() > 0.01
        sleep_and_wake(started)
        assert update(started, stream(model)) is None
        samples = sample(started, prompts())
        samples += sample(started, [sequence for sequence, _ in samples])  # from the prefix cache
    assert gaps(model, samples).max() == 0
    assert gaps(with_bf16_cache(model), samples).median() > 0


@pytest.mark.extended
@pytest.mark.parametrize("family", ["olmoe", "deepseek_v3", "glm4_moe_lite", "qwen3_5_moe", "qwen3_next"])
def test_other_families_have_a_strict_gap_of_zero(tmp_path, family):
    """The longest prompts take two chunks."""
    changes = {"deepseek_v3": {"rope_parameters": dict(DEEPSEEK_YARN)}}
    hybrid = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    changes["qwen3_5_moe"] = changes["qwen3_next"] = hybrid
    model = learner(tmp_path, STRICT, family, num_hidden_layers=3, **changes.get(family, {}))
    with engine(tmp_path, max_total_tokens=1 << 18) as started:
        if family == "deepseek_v3":  # in GiB, for three layers that each hold 32 + 8 values of a token
            (state,) = started.get_server_info()["internal_states"]
            assert state["memory_usage"]["kvcache"] == pytest.approx(3 * 2 * 40 / 2**12, abs=0.006)
        if family == "qwen3_5_moe":
            with pytest.raises(ValueError, match="runs text only"):
                started.generate(input_ids=[5, 6], image_data=b"an image")
        assert gaps(model, sample(started, prompts(), 20)).max() == 0
        optimizer_step(model)
        assert gaps(model, sample(started, prompts())).mean() > 0.01
        assert update(started, stream(model)) is None
        assert gaps(model, sample(started, prompts())).max() == 0


@on_cpu
@pytest.mark.parametrize("ep_size", [1, pytest.param(2, marks=pytest.mark.extended)], ids=["tp", "ep"])
def test_two_ranks_give_the_bits_of_one(tmp_path, monkeypatch, ep_size):
    """The learner has one rank's bits. One case has the 8-bit cache, and log-probabilities before the temperature."""
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", str(int(unscaled := ep_size == 2)))
    model = learner(tmp_path, STRICT.replace(kv_cache="int8" if unscaled else "bf16"), **NARROW)
    with engine(tmp_path, tp_size=2, ep_size=ep_size) as started:
        assert gaps(model, sample(started, [[5, 6]], 4, 0.5), 1.0 if unscaled else 0.5).max() == 0
        assert gaps(model, sample(started, prompts())).max() == 0
        optimizer_step(model)
        assert gaps(model, sample(started, prompts())).mean() > 0.01
        assert update(started, stream(model, max_bytes=5000)) is None
        assert gaps(model, sample(started, prompts())).max() == 0


@on_cpu
@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_sglangs_own_model_holds_the_learners_experts(tmp_path, tp_size):
    # SGLang's model keeps a head of its own under a tied config.
    model = learner(tmp_path / "first", EXPERTS, **NARROW, tie_word_embeddings=tp_size == 1)
    with engine(tmp_path / "first", EXPERTS, tp_size=tp_size, ep_size=tp_size) as started:
        aligned = gaps(model, sample(started, prompts())).median()
        optimizer_step(model, lr=0.02)
        assert 0 < aligned < 0.1 < gaps(model, sample(started, prompts())).median()
        assert update(started, stream(model)) is None
        assert gaps(model, sample(started, prompts())).median() < 0.1
        optimizer_step(model, lr=0.02)
        assert_bad_updates_are_loud(started, model, tmp_path / "second")
        assert gaps(model, sample(started, prompts())).median() < 0.1


@pytest.mark.parametrize("release", [*RELEASES, "qwen3_next"])
def test_sglang_reads_a_config_as_the_learner_does(tmp_path, release):
    """SGLang's own class for Qwen3-Next drops the layers' types and RoPE of a checkpoint that transformers saved."""
    from sglang.srt.configs.model_config import get_config
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if release in RELEASES:
        learners = learners_config(release)
        write_config(tmp_path, release)
    else:
        settings = {**COMMON, **HYBRID, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
        learners = transformers.Qwen3NextConfig(**settings, architectures=["Qwen3NextForCausalLM"])
        learners.save_pretrained(tmp_path)
    arguments = resolved(model_path=str(tmp_path), quantization=record.METHOD, **({} if GPU else SGLANG_ARGUMENTS))
    config = get_config(str(tmp_path), False, model_override_args=json.loads(arguments.json_model_override_args))
    assert record.recorded_spec(config).alignment == "strict"
    assert repr(describe(transformers_config(config))) == repr(describe(learners))


def test_overrides_of_nested_entries_and_unshareable_heads(tmp_path):
    from sglang.srt.plugins import load_plugins

    def settled(overrides, folder=tmp_path, **more):
        settings = {"json_model_override_args": json.dumps(overrides), **more, **({} if GPU else SGLANG_ARGUMENTS)}
        return json.loads(
            resolved(model_path=str(folder), quantization=record.METHOD, **settings).json_model_override_args
        )

    load_plugins()
    learner(tmp_path, STRICT, rope_theta=1e6, num_attention_heads=6)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    for key in ("rope_scaling", "rope_parameters"):
        overrides = settled({key: yarn})
        assert overrides["rope_parameters"] == {**yarn, "rope_theta": 1e6} and "rope_scaling" not in overrides
    with pytest.raises(ValueError, match="3 ranks cannot share 6 attention heads and 2 KV heads"):
        settled({}, tp_size=3)
    nested = transformers.AutoConfig.for_model("qwen3_vl_moe", architectures=["Qwen3VLMoeForConditionalGeneration"])
    nested.save_pretrained(tmp_path / "nested")
    with pytest.raises(ValueError, match="replace all of the model's text_config"):
        settled({"text_config": {"rope_parameters": yarn}}, tmp_path / "nested")
