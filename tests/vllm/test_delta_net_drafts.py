"""Speculation with delta nets in real vLLM, where a rejected draft is taken back within the sequence's page."""

import contextlib
from unittest import mock

import pytest
from engines import counting_preemptions, engine, sample, worker_of
from helpers import GPU
from learning import gaps, learner, random_prompts
from verifier import NGRAM, SUFFIXES

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.samplers.vllm.patch_points import has_v1_runner

SPEC, VOCABULARY, TEMPERATURE = ExecutionSpec(alignment="strict"), 4, 0.5
# With these heads a block of 128 tokens is as large as a delta net's page. Two groups of layers have such pages.
SHAPE = {
    "head_dim": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "vocab_size": VOCABULARY,
}
BLOCK_BYTES = 128 * 512
SMALL = {
    "kv_cache_memory_bytes": 16 * BLOCK_BYTES,
    "max_model_len": 256,
    "max_num_batched_tokens": 150,
    "max_num_seqs": 8,
    "max_logprobs": 1,
}
pytestmark = pytest.mark.skipif(not has_v1_runner(), reason="needs vLLM's V1 runner")


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


@contextlib.contextmanager
def verdicts(llm):
    """Collects the position of each drafted token that ran, and whether it was accepted."""
    scheduler, found = scheduler_of(llm), []
    own = scheduler.update_from_output

    def update(step, output):
        for name, draft in step.scheduled_spec_decode_tokens.items():
            accepted = len(output.sampled_token_ids[output.req_id_to_index[name]]) - 1
            found.extend((scheduler.requests[name].num_tokens + index, index < accepted) for index in range(len(draft)))
        return own(step, output)

    with mock.patch.object(scheduler, "update_from_output", update):
        yield found


def assert_both_verdicts_on_both_sides(found):
    for near in (range(58, 63), range(1, 6)):
        assert {accepted for position, accepted in found if position > 6 and position % 64 in near} == {False, True}


def assert_steps_fit_their_graphs(llm, prompts):
    """The runner chooses graphs and pads as on a GPU, and then runs the model eagerly. Returns the samples."""
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import get_forward_context

    def note(*arguments):
        context = get_forward_context()
        assert context.cudagraph_runtime_mode == CUDAGraphMode.FULL
        keys, states = context.attn_metadata["layers.1.attn"].sequences, context.attn_metadata["layers.0.linear_attn"]
        tensors = keys.query_starts, keys.key_counts, keys.keys, states.starts, states.counts, states.table
        kernels = keys.longest_query > 1, states.longest > 1
        seen.append((kernels, context.batch_descriptor, [(x.data_ptr(), x.shape) for x in tensors]))

    runner, seen = worker_of(llm).model_runner, []
    dispatcher, config = runner.cudagraph_dispatcher, runner.compilation_config
    config.cudagraph_capture_sizes, config.max_cudagraph_capture_size = [1, 2, 4, 8, 150], 150
    dispatcher.initialize_cudagraph_keys(CUDAGraphMode.FULL_DECODE_ONLY, runner.uniform_decode_query_len)
    runner.get_model().register_forward_pre_hook(note)
    for graph in dispatcher.cudagraph_keys[CUDAGraphMode.FULL]:
        runner._dummy_run(graph.num_tokens, CUDAGraphMode.FULL, uniform_decode=graph.uniform)
    captured, seen[:] = list(seen), []
    samples = [one for prompt in prompts for one in sample(llm, [prompt], 9, TEMPERATURE)]
    assert all(step in captured for step in seen)
    assert {kernels for kernels, *_ in seen} == {(False, False), (False, True), (True, True)}
    return samples


def with_drafts_across_chunks(llm, prompts):
    """The control, in which a draft may finish a chunk."""
    from nvfp4_plugins.samplers.vllm import hybrid_drafts

    with mock.patch.object(hybrid_drafts, "draft_room", lambda position: 3):
        return sample(llm, prompts, 9, TEMPERATURE)


@pytest.mark.extended
def test_ngrams_keep_the_gap_at_0_around_a_chunks_end_and_through_preemption(tmp_path):
    from nvfp4_plugins.samplers.vllm import hybrid_model

    model = learner(tmp_path, SPEC, "qwen3_5_moe", **SHAPE)
    prompts = random_prompts([1, 56, 57, 58, 119, 120, 121, 122], VOCABULARY)
    with engine(tmp_path, speculative_config=dict(NGRAM), **SMALL) as llm:
        groups = scheduler_of(llm).kv_cache_config.kv_cache_groups
        assert {getattr(group.kv_cache_spec, "num_speculative_blocks", 0) for group in groups} == {0}
        with counting_preemptions(llm) as preemptions, verdicts(llm) as found:
            samples = sample(llm, prompts * 2, 15, TEMPERATURE)
        # vLLM 0.24 cached this prefix's state between steps with drafts, where 0.29 keeps only those of prompts.
        # The last prompt has a single token beyond it.
        longer = samples[-1][0]
        samples += sample(llm, [prompts[1], longer[:135], longer[:129]], 5, TEMPERATURE, cached := [])
        controls = [with_drafts_across_chunks(llm, prompts[2:4] * 2)]
        if not GPU:
            with mock.patch.object(hybrid_model, "with_spare_taps", lambda weights, drafts: weights):
                controls.append(sample(llm, prompts[1:3], 5, TEMPERATURE))
            samples += assert_steps_fit_their_graphs(llm, [prompts[3], prompts[3][:6]])
    print(f"{sum(accepted for _, accepted in found)} of {len(found)} accepted, {preemptions.call_count} preemptions")
    assert gaps(model, samples, TEMPERATURE).max() == 0
    assert all(gaps(model, control, TEMPERATURE).max() > 0 for control in controls)
    assert preemptions.call_count > 0 and cached[-1] == 128
    assert_both_verdicts_on_both_sides(found)


@pytest.mark.extended
def test_suffix_drafts_keep_the_gap_at_0_without_a_prefix_cache(tmp_path):
    model, prompts = learner(tmp_path, SPEC, "qwen3_next", **SHAPE), random_prompts([54, 57], VOCABULARY)
    roomy = SMALL | {"kv_cache_memory_bytes": 64 * BLOCK_BYTES, "max_num_seqs": 32}  # for the drafts' rows
    with engine(tmp_path, speculative_config=dict(SUFFIXES), enable_prefix_caching=False, **roomy) as llm:
        with verdicts(llm) as found:
            samples = sample(llm, prompts * 4, 18, TEMPERATURE)
        control = with_drafts_across_chunks(llm, prompts[1:] * 8)
    print(f"{sum(accepted for _, accepted in found)} of {len(found)} accepted")
    assert gaps(model, samples, TEMPERATURE).max() == 0 < gaps(model, control, TEMPERATURE).max()
    assert_both_verdicts_on_both_sides(found)


def test_another_scheduler_is_refused(tmp_path):
    from vllm import EngineArgs

    learner(tmp_path, SPEC, "qwen3_next")
    common = {"quantization": record.METHOD, "skip_tokenizer_init": True, "max_model_len": 512}
    own = "vllm.v1.core.sched.scheduler.Scheduler"
    with pytest.raises(ValueError, match=f"scheduler_cls={own} is not supported"):
        EngineArgs(str(tmp_path), speculative_config=dict(NGRAM), scheduler_cls=own, **common).create_engine_config()
