"""Latent attention and gpt-oss in real vLLM, and the exports of those families and of the ones with delta nets."""

import pytest
import torch
import transformers
from engines import assert_a_sync_closes_the_gap, cache_tokens, counting_preemptions, engine, sample
from exports import export
from helpers import GPU
from learning import gaps, learner, random_prompts
from releases import RELEASES, learners_config, write_config
from tiny import DEEPSEEK_YARN, GLM_47_FLASH_WIDTHS, GPT_OSS_20B_WIDTHS, HYBRID_FAMILIES

from nvfp4_plugins import ExecutionSpec, convert, record
from nvfp4_plugins.decoder.families import describe
from nvfp4_plugins.diagnosis.diagnose import Request, diagnose
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.models.layout import transformers_config
from nvfp4_plugins.samplers.weights import engine_manifest

SPEC = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)
SMALL = {"block_size": 64, "max_model_len": 256, "enable_sleep_mode": GPU}


def assert_no_gap(llm, model):
    """Through chunked prefill, preemption, the prefix cache, sleep and a sync."""
    with counting_preemptions(llm) as preemptions:
        samples = sample(llm, prompts := random_prompts([60, 120, 125, 58, 1, 185]), 12, 0.7)
    samples += sample(llm, [prompts[-1]], 12, 0.7, cached := [])
    assert gaps(model, samples, 0.7).max() == 0
    assert preemptions.call_count > 0 and cached == [128]
    assert_a_sync_closes_the_gap(llm, model, samples, prompts[:2])


@pytest.mark.extended
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite"])
def test_latent_attention_has_no_gap_and_caches_only_the_latent(tmp_path, family):
    changes = {"rope_parameters": dict(DEEPSEEK_YARN)} if family == "deepseek_v3" else {"q_lora_rank": None}
    model = learner(tmp_path, SPEC, family, num_hidden_layers=3, **changes)
    # vLLM's own models also hold 32 + 8 values in BF16, for each token and layer.
    with engine(tmp_path, kv_cache_memory_bytes=512 * 3 * 2 * 40, **SMALL) as llm:
        assert cache_tokens(llm) == 512 and llm.llm_engine.vllm_config.scheduler_config.enable_chunked_prefill
        assert_no_gap(llm, model)


@pytest.mark.extended
@pytest.mark.parametrize("kv_cache", ["bf16", "int8"])
def test_gpt_oss_has_no_gap_while_vllm_frees_the_blocks_before_the_window(tmp_path, kv_cache):
    model = learner(tmp_path, SPEC.replace(kv_cache=kv_cache), "gpt_oss", sliding_window=8)
    block = 64 * 2 * 2 * (32 if kv_cache == "bf16" else 18)  # of one layer, with the keys and values of two heads
    with engine(tmp_path, kv_cache_memory_bytes=12 * block, **SMALL) as llm:
        groups = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
        assert len(groups) == 2 and cache_tokens(llm) == 12 * 64
        assert_no_gap(llm, model)


@pytest.mark.skipif(not GPU, reason="takes the CPU too long")
@pytest.mark.parametrize("family", ["glm4_moe_lite", "gpt_oss"])
def test_the_gap_is_zero_at_the_released_widths(tmp_path, family):
    """50,000 tokens, with a cache of about 75,000 that cannot hold their sequences at once."""
    if family == "gpt_oss":
        widths, memory = GPT_OSS_20B_WIDTHS | {"num_local_experts": 8}, 75_000 * 2048
    else:
        widths, memory = GLM_47_FLASH_WIDTHS | {"n_routed_experts": 16, "num_hidden_layers": 3}, 75_000 * 3 * 1152
    model = learner(tmp_path, SPEC, family, **widths)
    large = {"kv_cache_memory_bytes": memory, "max_model_len": 8192, "max_num_batched_tokens": 2048}
    with engine(tmp_path, max_num_seqs=64, **large) as llm, counting_preemptions(llm) as preemptions:
        lengths = [7000, 3500, *torch.randint(1000, 1700, (48,)).tolist()]
        samples = sample(llm, random_prompts(lengths), 1000)
    assert gaps(model, samples).max() == 0 and preemptions.call_count > 0
    # The control keeps the experts, and takes transformers' own operations for the rest.
    assert gaps(convert(model.bfloat16(), SPEC.replace(alignment="experts")), samples[2:4]).median() > 0


@pytest.mark.parametrize("release", RELEASES)
def test_vllm_reads_a_released_config_as_the_learner_does(tmp_path, monkeypatch, release):
    from vllm import EngineArgs

    learners = describe(learners_config(release))
    monkeypatch.setattr(transformers.DeepseekV3Config, "model_type", "deepseek_v3")  # vLLM renames it for Kimi-K2
    arguments = {"quantization": record.METHOD, "skip_tokenizer_init": True, "max_model_len": 512}
    config = EngineArgs(str(write_config(tmp_path, release)), **arguments).create_engine_config().model_config.hf_config
    assert record.recorded_spec(config).alignment == "strict"
    assert repr(describe(transformers_config(config))) == repr(learners)
    if config.model_type != "gpt_oss" and config.rope_parameters["rope_type"] == "yarn":
        config.rope_parameters["rope_type"] = "deepseek_yarn"  # as vLLM's own model does, under `experts`
    assert engine_manifest(config).layers


def test_gpt_oss_without_strict_is_refused_at_start_up(tmp_path):
    from vllm import EngineArgs

    arguments = {"quantization": record.METHOD, "skip_tokenizer_init": True, "block_size": 16}
    with pytest.raises((SettingError, ValueError), match=r"gpt-oss needs strict alignment.*block_size=16"):
        EngineArgs(str(write_config(tmp_path, "gpt-oss-20b")), **arguments).create_engine_config()


@pytest.mark.extended
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_next", "qwen3_5_moe"])
def test_an_export_is_served_and_diagnosed_with_no_gap(tmp_path, family):
    hybrid = family in HYBRID_FAMILIES
    model = learner(tmp_path / "in", SPEC, family, **({} if hybrid else {"num_hidden_layers": 3}))
    with engine(export(tmp_path / "in", tmp_path / "out"), quantization=None, enable_prefix_caching=not hybrid) as llm:
        assert gaps(model, sample(llm, random_prompts([60, 3]))).max() == 0
    small = {"kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.05}
    request = Request(
        str(tmp_path / "in"), "vllm", SPEC, SPEC, engine_arguments=small, sequences=4, tokens=8, control=False
    )
    report = diagnose(request)
    assert [finding["cause"] for finding in report["findings"]] == ["clean"] and report["logprob_gap"]["max"] == 0
