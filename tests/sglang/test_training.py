"""verl's own `main_ppo` with SGLang as its rollout."""

import json
import os
import re

import pytest
from helpers import GPU
from int8_runs import assert_trains_a_dense_model
from runs import ROLLOUT, train
from sglang_engines import WITHOUT_LIBRARIES, other_models

from nvfp4_plugins.standins.environment import SGLANG_ARGUMENTS

ARGUMENTS = {
    "max_total_tokens": 16384,
    **({**WITHOUT_LIBRARIES, "cuda_graph_bs": [8, 32]} if GPU else SGLANG_ARGUMENTS),
}
ENGINE = f"+{ROLLOUT}.engine_kwargs.sglang"
SGLANG = [
    f"{ROLLOUT}.name=sglang",
    f"{ROLLOUT}.n=4",
    "data.train_batch_size=8",
    "data.max_response_length=8",  # with 4 tokens, one step in 60 earns no reward and so has no gradient
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    *(f"{ENGINE}.{name}={json.dumps(value)}" for name, value in ARGUMENTS.items()),
]
FP8_CACHE = f"{ENGINE}.kv_cache_dtype=fp8"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = other_models("qwen3_moe")
    settings = "trainer.total_training_steps=3", "trainer.save_freq=3", f"{ROLLOUT}.temperature=0.7"
    return train(tmp_path_factory.mktemp("first"), *SGLANG, FP8_CACHE, *settings, "--nvfp4", "on_gap=warn")


@pytest.mark.extended
def test_it_trains_with_no_gap(first):
    first.assert_trained(3, sequences=32)
    assert set(first.series("nvfp4/logprob_gap_max")) == {0} and "alignment  strict" in first.output
    assert "kv_cache_dtype=fp8 selects kv_cache=int8" in first.log


@pytest.mark.extended
def test_a_resumed_run_has_the_same_sampler_bytes_and_a_broken_sync_stops_it(first, tmp_path):
    resume = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={first.folder}/checkpoints/global_step_3"
    run = train(tmp_path, *SGLANG, FP8_CACHE, *resume, "trainer.total_training_steps=6", flipped_bits=3)
    checksums = first.series("nvfp4/sync_checksum")
    assert checksums[-1] != checksums[-2] and f"checksum {checksums[-1]}" in run.output, run.output
    assert run.series("nvfp4/logprob_gap_max") == [0]
    assert run.code != 0 and "has a wrong checksum: the transport changed it" in run.log


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs SGLang's kernel library")
def test_another_plugins_weight_format_reaches_sglangs_own_model(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_DISABLED_MODEL_ARCHS", other_models("qwen3"))
    assert_trains_a_dense_model(tmp_path, *SGLANG, f"{ENGINE}.attention_backend=torch_native")


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="the batch fills the largest CUDA graph, which leaves no row for a draft")
def test_it_trains_with_drafts_and_no_gap(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_DISABLED_MODEL_ARCHS", other_models("qwen3_moe"))
    drafts = "speculative_algorithm=NVFP4_SUFFIX", "log_level=info", "decode_log_interval=4"
    # The random model must be this cold to repeat itself, or the drafter rightly proposes nothing.
    settings = "trainer.total_training_steps=2", "data.max_response_length=16", f"{ROLLOUT}.temperature=0.02"
    settings += f"{ROLLOUT}.top_p=0.95", "--nvfp4", "min_p=0.05"
    run = train(tmp_path, *SGLANG, *(f"{ENGINE}.{setting}" for setting in drafts), *settings)
    assert run.code == 0 and run.series("nvfp4/logprob_gap_max") == [0, 0], run.output
    assert max(map(float, re.findall(r"accept len: ([\d.]+)", run.log))) > 1 and "NOTICED sampler" in run.log
