"""The families with delta nets in real vLLM, whose state cache holds our pages."""

import json

import pytest
import torch
import transformers
from engines import assert_a_sync_closes_the_gap, counting_preemptions, engine, sample
from helpers import GPU
from learning import gaps, learner, random_prompts
from tiny import MROPE, QWEN35_35B_WIDTHS, tiny_config

from nvfp4_plugins import ExecutionSpec, convert, record
from nvfp4_plugins.decoder.families import describe, has_delta_nets
from nvfp4_plugins.decoder.obstacles import in_config
from nvfp4_plugins.models.layout import transformers_config

SPEC = ExecutionSpec(alignment="strict", bf16_last_layers=0.5)
# With these heads a block of 128 tokens is as large as a delta net's page. Two groups of layers have such pages.
SHAPE = {
    "head_dim": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
BLOCK_BYTES = 128 * 512


@pytest.mark.parametrize(
    ("family", "prefix_caching"), [("qwen3_5_moe", True), pytest.param("qwen3_next", False, marks=pytest.mark.extended)]
)
def test_the_gap_is_zero_through_chunked_prefill_preemption_and_a_sync(tmp_path, family, prefix_caching):
    model = learner(tmp_path, SPEC, family, **SHAPE)
    small = {"kv_cache_memory_bytes": 13 * BLOCK_BYTES, "max_model_len": 256, "max_num_batched_tokens": 150}
    small["max_num_seqs"] = 8  # for its CUDA graphs, vLLM needs a block for each
    with engine(tmp_path, enable_prefix_caching=prefix_caching, enable_sleep_mode=GPU, **small) as llm:
        with counting_preemptions(llm) as preemptions:
            samples = sample(llm, prompts := random_prompts([60, 120, 125, 123, 1, 185]), 12, 0.7)
        samples += sample(llm, [prompts[-1][:140]], 12, 0.7, cached := [])
        assert gaps(model, samples, 0.7).max() == 0
        assert preemptions.call_count > 0 and cached == [128 * prefix_caching]
        assert_a_sync_closes_the_gap(llm, model, samples, prompts[:2])


@pytest.mark.extended
def test_an_engine_that_is_asked_for_images_is_not_strict(tmp_path):
    from vllm import EngineArgs

    config = tiny_config("qwen3_5_moe")
    config.architectures = ["Qwen3_5MoeForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    for images, alignment in ((0, "strict"), (2, "experts")):
        arguments = {
            "quantization": record.METHOD,
            "skip_tokenizer_init": True,
            "limit_mm_per_prompt": {"image": images},
        }
        model = EngineArgs(str(tmp_path), **arguments).create_engine_config().model_config
        assert record.recorded_spec(model.hf_config).alignment == alignment
        assert model.is_multimodal_model == bool(images)


@pytest.mark.skipif(not GPU, reason="takes the CPU too long")
def test_the_gap_is_zero_at_the_widths_of_qwen3_5(tmp_path):
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    widths = QWEN35_35B_WIDTHS | {"num_experts": 16, "num_hidden_layers": 4, "layer_types": kinds}
    model = learner(tmp_path, SPEC, "qwen3_5_moe", **widths)
    # 118 blocks, which is more than max_num_seqs.
    large = {"kv_cache_memory_bytes": 400 << 20, "max_model_len": 8192, "max_num_batched_tokens": 2048}
    with engine(tmp_path, max_num_seqs=64, **large) as llm, counting_preemptions(llm) as preemptions:
        lengths = [7000, 3500, *torch.randint(1000, 1700, (48,)).tolist()]
        samples = sample(llm, random_prompts(lengths), 1000)
    assert gaps(model, samples).max() == 0 and preemptions.call_count > 0
    # The control keeps the experts, and takes transformers' own operations for the rest.
    assert gaps(convert(model.bfloat16(), SPEC.replace(alignment="experts")), samples[2:4]).median() > 0


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe"])
def test_vllms_config_class_gives_the_learners_description(tmp_path, family):
    """The published files leave the layers' types and RoPE to older fields, and count layers that only draft."""
    from vllm.transformers_utils.config import get_config

    text = {"num_hidden_layers": 8, "full_attention_interval": 4, "mtp_num_hidden_layers": 1, "head_dim": 256}
    if family == "qwen3_next":
        written = {**text, "rope_theta": 10000000, "rope_scaling": None, "partial_rotary_factor": 0.25}
    else:
        rope = {**MROPE, "mrope_section": [11, 11, 10], "rope_theta": 10000000, "partial_rotary_factor": 0.25}
        written = {"text_config": {**text, "model_type": "qwen3_5_moe_text", "rope_parameters": rope}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **written}))
    own = transformers.Qwen3NextConfig if family == "qwen3_next" else transformers.Qwen3_5MoeConfig
    learners, engines = own.from_pretrained(tmp_path), get_config(tmp_path, False)
    assert in_config(engines) == in_config(learners) == [] and has_delta_nets(engines)
    assert repr(description := describe(transformers_config(engines))) == repr(describe(learners))
    assert len(description.body.rope.frequencies) == 32
