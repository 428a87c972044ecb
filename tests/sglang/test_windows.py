"""gpt-oss in real SGLang, whose layers with a window have a pool of their own."""

import json

import pytest
from learning import gaps, learner, optimizer_step, prompts, random_prompts, stream
from sglang_engines import engine, sample, sleep_and_wake, update

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.samplers.sglang.patch_points import can_speculate

pytestmark = pytest.mark.extended
POOLS = {"max_total_tokens": 4096, "swa_full_tokens_ratio": 0.25}
PAGE = 64


def generate(started, batch, tokens, temperature=1.0):
    """Returns what `sample` does, and each request's statistics."""
    settings = {"temperature": temperature, "max_new_tokens": tokens, "ignore_eos": True}
    found = [output["meta_info"] for output in started.generate(None, settings, input_ids=batch, return_logprob=True)]
    tokens = [list(zip(*own["output_token_logprobs"])) for own in found]
    return [([*prompt, *ids], list(logprobs)) for prompt, (logprobs, ids, _) in zip(batch, tokens)], found


@pytest.mark.parametrize(("cache", "window", "head_bytes"), [("bf16", 20, 64), ("int8", 70, 34)])
def test_keys_that_leave_the_window_are_freed_and_the_gap_is_0(tmp_path, cache, window, head_bytes):
    from sglang_pools import Engine

    spec = ExecutionSpec(alignment="strict", kv_cache=cache)
    model = learner(tmp_path, spec, "gpt_oss", num_hidden_layers=3, sliding_window=window, head_dim=32)
    with engine(tmp_path, kind=Engine, **POOLS) as started:
        # One full layer and two with a window. A token has a key and a value for each of two heads.
        sizes = [layers * (tokens + PAGE) * 4 * head_bytes for layers, tokens in ((1, 4096), (2, 1024))]
        assert json.loads((tmp_path / "pools.json").read_text()) == {"bytes": sizes, "can sleep": True}

        # These 1,200 tokens would not fit the smaller pool at once.
        samples, found = generate(started, random_prompts([3, 5, 7]), 395)
        assert gaps(model, samples).max() == 0 and not any(own["num_retractions"] for own in found)
        samples, (found,) = generate(started, [samples[0][0]], 4)
        assert gaps(model, samples).max() == 0 and found["cached_tokens"] == 384

        optimizer_step(model)
        assert gaps(model, sample(started, prompts())).mean() > 0.01
        sleep_and_wake(started)
        assert update(started, stream(model)) is None
        assert gaps(model, sample(started, [*prompts(), *random_prompts([400, 300])], 70)).max() == 0


@pytest.mark.skipif(not can_speculate(), reason="needs SGLang 0.5.12")
def test_drafted_tokens_have_slots_in_both_pools(tmp_path):
    model = learner(tmp_path, ExecutionSpec(alignment="strict"), "gpt_oss", sliding_window=20, vocab_size=14)
    with engine(tmp_path, speculative_algorithm="NVFP4_SUFFIX", **POOLS) as started:
        for _ in range(2):
            samples, found = generate(started, random_prompts([50], 14) * 2, 250, 0.2)
            assert gaps(model, samples, 0.2).max() == 0
            assert all(own["spec_verify_ct"] < 230 for own in found)
