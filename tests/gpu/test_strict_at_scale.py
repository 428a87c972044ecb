"""The gap at the widths of Qwen3-30B-A3B and GLM-4.5-Air, with vLLM's own defaults."""

import random

import pytest
from engines import cache_tokens, counting_preemptions, sample, sync
from helpers import DEVICE
from learning import gaps, random_prompts, with_bf16_cache
from tiny import GLM_45_AIR_WIDTHS, QWEN3_30B_WIDTHS, tiny_model

from nvfp4_plugins import ExecutionSpec, convert

VOCABULARY = 151936
LONGEST = 32768
# GLM's first layer is dense.
CASES = {"strict": ("qwen3_moe", QWEN3_30B_WIDTHS, 8), "glm": ("glm4_moe", GLM_45_AIR_WIDTHS, 3)}


def start(folder, spec, family, widths, layers, **arguments):
    """A learner, and an engine that holds its weights."""
    from vllm import LLM

    model = tiny_model(family, device=DEVICE, **widths, num_hidden_layers=layers, vocab_size=VOCABULARY)
    model.config.architectures = [type(model).__name__]
    convert(model, spec).config.save_pretrained(folder)
    llm = LLM(
        str(folder),
        quantization="nvfp4_plugins",
        load_format="dummy",
        skip_tokenizer_init=True,
        # The learner shares the GPU.
        gpu_memory_utilization=0.1,
        **arguments,
    )
    sync(llm, model)
    return model, llm


def differing(name, model, samples):
    """The number of tokens whose log-probabilities differ, and of all tokens."""
    gap = gaps(model, samples)
    print(f"{name}: {int((gap != 0).sum())} of {len(gap)} tokens differ, mean {gap.mean():.4f}, max {gap.max():.4f}")
    return int((gap != 0).sum()), len(gap)


@pytest.mark.parametrize(("family", "widths", "layers"), CASES.values(), ids=CASES)
def test_100_000_sampled_tokens(tmp_path, family, widths, layers):
    cache = {"kv_cache_memory_bytes": layers * widths["num_key_value_heads"] * (192 << 20), "max_model_len": 40960}
    model, llm = start(tmp_path, ExecutionSpec(alignment="strict"), family, widths, layers, **cache)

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

    wrong, compared = differing("strict", model, samples)
    assert wrong == 0 and compared >= 100_000
    wrong, compared = differing("control", convert(model, ExecutionSpec(alignment="experts")), samples[:4])
    assert wrong > compared / 2


def test_50_000_tokens_from_a_crowded_8_bit_cache(tmp_path):
    layers, capacity, widths = 2, LONGEST * 3 // 2, QWEN3_30B_WIDTHS
    size = capacity * layers * widths["num_key_value_heads"] * 2 * (widths["head_dim"] + 2)
    cache = {"kv_cache_memory_bytes": size, "max_model_len": LONGEST, "max_num_seqs": 128}
    model, llm = start(tmp_path, ExecutionSpec.preset("fast"), "qwen3_moe", widths, layers, **cache)
    assert cache_tokens(llm) == capacity

    # Together these need three times the cache.
    chance = random.Random(0)
    lengths, tokens = ([chance.randint(low, high) for _ in range(180)] for low, high in ((1, 1000), (200, 400)))
    with counting_preemptions(llm) as preemptions:
        samples = sample(llm, random_prompts(lengths, VOCABULARY), tokens)
    long = sample(llm, random_prompts([LONGEST // 4, LONGEST - 256], VOCABULARY), 256)
    # These find their keys in the prefix cache, where prefill and decoding left them.
    cached = []
    samples += long + sample(llm, [sequence[:-70] for sequence, _ in long], 70, cached=cached)
    print(f"{preemptions.call_count} preemptions, and {cached} tokens from the prefix cache")
    assert preemptions.call_count > 0 and max(cached) > LONGEST - 256 and len(samples[-1][0]) == LONGEST

    wrong, compared = differing("8-bit cache", model, samples)
    assert wrong == 0 and compared >= 50_000
    wrong, compared = differing("control", with_bf16_cache(model), samples[:4])
    assert wrong > compared / 2
