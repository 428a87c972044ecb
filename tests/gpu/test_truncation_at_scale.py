"""Truncated sampling over the whole vocabulary, at the widths of Qwen3-30B-A3B."""

import random

import torch
from engines import engine, sync
from helpers import DEVICE
from learning import gaps, random_prompts
from tiny import QWEN3_30B_WIDTHS, tiny_model
from truncated import sample_vllm, truncated_gaps

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.truncation import Truncation

VOCABULARY = 151936
CASES = [(1.0, Truncation(top_p=0.95)), (1.0, Truncation(top_k=20)), (0.7, Truncation(0.01, 2000, 0.95))]


def test_50_000_truncated_tokens(tmp_path):
    model = tiny_model("qwen3_moe", device=DEVICE, **QWEN3_30B_WIDTHS, num_hidden_layers=2, vocab_size=VOCABULARY)
    model.config.architectures = [type(model).__name__]
    convert(model, ExecutionSpec(alignment="strict")).config.save_pretrained(tmp_path)
    # The three kinds share each batch, which takes every size from 150 down to 1.
    chance = random.Random(0)
    prompts = random_prompts([chance.randint(1, 200) for _ in range(150)], VOCABULARY)
    settings = [{"temperature": temperature, **case.settings()} for temperature, case in CASES] * 50
    requests = [(prompt, chance.randint(250, 500), own) for prompt, own in zip(prompts, settings)]
    room = {"kv_cache_memory_bytes": 1 << 30, "max_model_len": 1024, "max_num_seqs": 160, "max_num_batched_tokens": 512}
    with engine(tmp_path, load_format="dummy", **room) as llm:
        sync(llm, model)
        samples = sample_vllm(llm, requests)

    gap = torch.cat([truncated_gaps(model, samples[first::3], *case) for first, case in enumerate(CASES)])
    print(f"truncation: {int((gap != 0).sum())} of {len(gap)} tokens differ")
    assert gap.max() == 0 and len(gap) >= 50_000
    assert gaps(model, samples[:2]).median() > 0.01
