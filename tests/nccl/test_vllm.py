import pytest
from engines import sample
from helpers import GPU
from learning import gaps, learner, prompts, random_prompts
from one_gpu import ranks_that_exchanged, ranks_that_replayed
from one_gpu_vllm import negate_second_ranks_experts, reset_prefix_cache, sample_counting_drafts, two_ranks
from verifier import SUFFIXES

from nvfp4_plugins import ExecutionSpec


@pytest.mark.parametrize("unsummed", [False, True], ids=["running_sum", "as_more_ranks"])
def test_tp_2_under_cuda_graphs_has_the_bits_of_one_rank(tmp_path, unsummed):
    model = learner(tmp_path, ExecutionSpec(alignment="strict", bf16_last_layers=0.5), vocab_size=332)
    # Steps of 49 to 96 tokens have no graph, so they can take the sparse exchange.
    graphs = {"compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 48]}} if GPU else {}
    with two_ranks(tmp_path, unsummed, **graphs) as ranks:
        ranks(reset_prefix_cache)  # waits for the start-up, whose exchanges do not count
        ranks_that_exchanged(tmp_path)
        for temperature in (1.0, 0.7):
            assert gaps(model, ranks(sample, prompts(), 20, temperature), temperature).max() == 0
        assert ranks_that_replayed(tmp_path) == ([0, 1] if GPU else [])
        assert ranks_that_exchanged(tmp_path) == ([0, 1] if unsummed else [])
        ranks(negate_second_ranks_experts)
        assert gaps(model, ranks(sample, prompts())).mean() > 0.01


def test_both_ranks_make_the_same_drafts_under_asynchronous_scheduling(tmp_path):
    model = learner(tmp_path, ExecutionSpec(), vocab_size=8)
    graphs = {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 8, 16]}} if GPU else {}
    with two_ranks(tmp_path, speculative_config=dict(SUFFIXES), **graphs) as ranks:
        samples, counts = ranks(sample_counting_drafts, random_prompts([20, 50], 8) * 2, [60, 30, 40, 50], 0.2)
    assert gaps(model, samples, 0.2).max() == 0 and 0 < counts["accepted"] < counts["drafted"]
