"""The gap at the widths of Qwen3-30B-A3B and GLM-4.5-Air, with vLLM's own defaults."""

import random

import pytest
from engines import sample, sync
from helpers import DEVICE
from learning import gaps, random_prompts
from tiny import GLM_45_AIR_WIDTHS, QWEN3_30B_WIDTHS, tiny_model

from nvfp4_plugins import ExecutionSpec, convert

VOCABULARY = 151936
# `experts` is the control, and two layers are enough for its gap. GLM's first layer is dense.
CASES = {
    "strict": ("qwen3_moe", QWEN3_30B_WIDTHS, 8, "strict"),
    "experts": ("qwen3_moe", QWEN3_30B_WIDTHS, 2, "experts"),
    "glm": ("glm4_moe", GLM_45_AIR_WIDTHS, 3, "strict"),
}


@pytest.mark.parametrize(("family", "widths", "layers", "alignment"), CASES.values(), ids=CASES)
def test_100_000_sampled_tokens(tmp_path, family, widths, layers, alignment):
    from vllm import LLM

    model = tiny_model(family, device=DEVICE, **widths, num_hidden_layers=layers, vocab_size=VOCABULARY)
    model.config.architectures = [type(model).__name__]
    convert(model, ExecutionSpec(alignment=alignment)).config.save_pretrained(tmp_path)
    llm = LLM(
        str(tmp_path),
        quantization="nvfp4_plugins",
        load_format="dummy",
        skip_tokenizer_init=True,
        # The learner shares the card.
        gpu_memory_utilization=0.1,
        kv_cache_memory_bytes=layers * widths["num_key_value_heads"] * (192 << 20),
        max_model_len=40960,
    )
    sync(llm, model)

    # Responses end at different times, so the batch takes every size from 300 down to 1. The long prompts exceed
    # one step's budget of tokens, so they are prefilled in chunks, beside other sequences' decoding.
    chance = random.Random(0)
    lengths = [chance.randint(1, 1500) for _ in range(290)] + [7680] * 10
    tokens = [chance.randint(100, 560) for _ in range(290)] + [512] * 10
    samples = sample(llm, random_prompts(lengths, VOCABULARY), tokens)
    # These find their keys in the prefix cache, where prefill and decoding left them.
    cached = []
    samples += sample(llm, [sequence[:-70] for sequence, _ in samples[-40:]], 70, cached=cached)
    assert min(cached) > 0 and max(len(sequence) for sequence, _ in samples) == 8192

    gap = gaps(model, samples)
    print(
        f"{alignment}: {int((gap != 0).sum())} of {len(gap)} tokens differ, mean {gap.mean():.4f}, max {gap.max():.4f}"
    )
    assert len(gap) >= 100_000
    assert not gap.any() if alignment == "strict" else gap.mean() > 1e-3
