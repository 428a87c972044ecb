"""Speculation under strict alignment, in real vLLM."""

import contextlib
from unittest import mock

import pytest
import torch
from engines import counting_preemptions, engine, scheduling_ahead, worker_of
from helpers import DEVICE, GPU
from learning import gaps, learner, random_prompts
from tiny import QWEN3_30B_WIDTHS
from truncated import sample_vllm, truncated_gaps
from verifier import NGRAM, SUFFIXES, verification

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.samplers.vllm.patch_points import has_v1_runner
from nvfp4_plugins.truncation import Truncation

VOCABULARY = 8
"""So few ids that every token has been seen before, and many drafts are right."""
pytestmark = pytest.mark.skipif(not has_v1_runner(), reason="needs vLLM's V1 runner")


@torch.no_grad()
def surprise(model, samples):
    """In standard deviations: how much more often than the policy would the sampler follows a bigram seen before."""
    excess = variance = 0
    for sequence, logprobs in samples:
        policy = model(torch.tensor([sequence], device=DEVICE)).logits[0].float().softmax(-1).tolist()
        for place in range(len(sequence) - len(logprobs), len(sequence)):
            context = sequence[:place]
            matches = (i + n for n in (2, 1) for i in range(place - n) if context[i : i + n] == context[-n:])
            if (match := next(matches, None)) is not None:
                chance = policy[place - 1][context[match]]
                excess, variance = (
                    excess + (sequence[place] == context[match]) - chance,
                    variance + chance * (1 - chance),
                )
    return excess / variance**0.5


@pytest.mark.extended
def test_the_gap_is_0_and_the_distribution_is_the_policys(tmp_path):
    model = learner(tmp_path, ExecutionSpec(), vocab_size=VOCABULARY)
    prompts = random_prompts(range(45, 61), VOCABULARY)
    plain = [(prompt, 100, {"temperature": 1.0}) for prompt in prompts]
    kinds = {"temperature": 0.7, "top_k": 4, "top_p": 0.9}, {"temperature": 0}
    with engine(tmp_path, speculative_config=dict(NGRAM), max_logprobs=1) as llm:
        with verification() as counts:
            samples = sample_vllm(llm, plain)
        with verification(biased=True):
            control = sample_vllm(llm, plain)
        truncated, greedy = sample_vllm(llm, [(prompts[0], 30, own) for own in kinds])
        # On the CPU, vLLM's own draw follows seeds only if every request has one, and no prefill is split.
        seeded = sample_vllm(llm, [(prompts[0][:20], 30, {"temperature": 1.0, "seed": 5})] * 2)
        (penalized,) = sample_vllm(llm, [(prompts[0], 30, {"temperature": 0, "frequency_penalty": 2})])
    scores = surprise(model, samples), surprise(model, control)
    print(counts, "surprise:", scores)
    assert 100 < counts["accepted"] < counts["drafted"] / 2 and abs(scores[0]) < 3.5 and scores[1] > 5
    assert gaps(model, [*samples, greedy, *seeded]).max() == 0 and gaps(model, control).max() > 0
    assert truncated_gaps(model, [truncated], 0.7, Truncation(top_k=4, top_p=0.9)).max() == 0
    assert seeded[0] == seeded[1] and len(set(penalized[0][-30:])) == VOCABULARY
    with torch.no_grad():
        logits = model(ids := torch.tensor([greedy[0]], device=DEVICE)).logits[0, -31:-1]
    assert torch.equal(logits.gather(1, ids[0, -30:, None])[:, 0], logits.amax(1))


@contextlib.contextmanager
def proposals(llm):
    """Collects each step's batch size, and each draft's first token with the sequence that it follows."""
    drafts, steps = worker_of(llm).model_runner.drafter.drafts, []
    own = drafts.look_up

    def look_up(names, depth):
        found, texts = own(names, depth), (drafts._requests[name][1] for name in names)
        firsts = [((*text.context, *text.tokens), draft[0]) for text, draft in zip(texts, found) if draft]
        steps.append((len(names), firsts))
        return found

    with mock.patch.object(drafts, "look_up", look_up):
        yield steps


@torch.no_grad()
def surprise_at_drafts(model, samples, steps, temperature):
    """In standard deviations: how much more often than under the policy a draft's first token was sampled."""
    drafted, excess, variance = [draft for _, drafts in steps for draft in drafts], 0, 0
    outcomes = {}
    for sequence, _ in samples:
        policy = (model(torch.tensor([sequence], device=DEVICE)).logits[0].float() / temperature).softmax(-1).tolist()
        outcomes |= {tuple(sequence[:end]): (sequence[end], policy[end - 1]) for end in range(1, len(sequence))}
    for text, token in drafted:
        if text in outcomes:  # a response's last draft is never verified
            sampled, policy = outcomes[text]
            excess, variance = (
                excess + (sampled == token) - policy[token],
                variance + policy[token] * (1 - policy[token]),
            )
    return excess / variance**0.5


@pytest.mark.extended
@pytest.mark.parametrize("ahead", [False, True], ids=["synchronous", "ahead"])
def test_suffix_drafts_keep_the_gap_at_0_and_the_distribution_the_policys(tmp_path, ahead):
    model, temperature = learner(tmp_path, ExecutionSpec(), vocab_size=VOCABULARY), 0.2
    prompts = random_prompts([50, 110], VOCABULARY)
    requests = [(prompt, 160 + 6 * index, {"temperature": temperature}) for prompt in prompts for index in range(4)]
    settings = {"max_logprobs": 1, "max_num_seqs": 32, **({} if ahead else {"async_scheduling": False})}
    with (
        scheduling_ahead() if ahead else contextlib.nullcontext(),
        engine(tmp_path, speculative_config=dict(SUFFIXES), **settings) as llm,
    ):
        assert worker_of(llm).model_runner.use_async_scheduling == ahead
        drafts = worker_of(llm).model_runner.drafter.drafts
        with verification() as counts, proposals(llm) as steps:
            samples = sample_vllm(llm, requests)
        with verification(biased=True), proposals(llm) as control_steps:
            control = sample_vllm(llm, requests)
        drafts.largest_batch = 3
        with proposals(llm) as tail:
            samples_with_a_limit = sample_vllm(llm, [(prompt, tokens - 150, own) for prompt, tokens, own in requests])
        for _ in range(1 + ahead):
            llm.llm_engine.step()  # which tells the worker of the last request's end
        assert drafts.entries == 0
    scores = [surprise_at_drafts(model, *run, temperature) for run in ((samples, steps), (control, control_steps))]
    print(counts, "surprise:", scores)
    assert 50 < counts["accepted"] < counts["drafted"] and abs(scores[0]) < 3.5 and scores[1] > 4.5
    assert gaps(model, samples + samples_with_a_limit, temperature).max() == 0
    assert gaps(model, control, temperature).max() > 0
    assert max(batch for batch, drafted in tail if drafted) <= 3 < max(batch for batch, drafted in steps if drafted)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_drafts_that_are_scheduled_ahead_change_no_greedy_response(tmp_path, family):
    """Requests begin, end and are preempted at different steps, and one reaches the longest length."""
    model = learner(tmp_path, ExecutionSpec(), family, vocab_size=VOCABULARY)
    stopping = {"min_tokens": 30, "stop_token_ids": [0, 1, 2, 3, 4]}
    kinds = [{}, {"frequency_penalty": 0.02}, {}, {"allowed_token_ids": [1, 2, 5]}, {}, stopping]
    prompts, lengths = random_prompts([40, 9, 50, 58, 110, 1], VOCABULARY), [45, 40, 30, 25, 18, 33]
    requests = [(*one, {"temperature": 0} | own) for *one, own in zip(prompts, lengths, kinds)]
    settings = {"max_model_len": 128, "block_size": 64, "max_logprobs": 1, "num_gpu_blocks_override": 6}
    with engine(tmp_path, **settings) as llm:
        want = sample_vllm(llm, requests)
    with scheduling_ahead(), engine(tmp_path, speculative_config=dict(SUFFIXES), **settings) as llm:
        assert worker_of(llm).model_runner.use_async_spec_decode
        with counting_preemptions(llm) as preemptions, verification() as counts:
            got = sample_vllm(llm, requests)
        with verification() as alone:
            got += [one for index in (1, 4, 5) for one in sample_vllm(llm, [requests[index]])]
    print(counts, alone, preemptions.call_count, "preemptions")
    assert got == [*want, want[1], want[4], want[5]] and gaps(model, got[::2][:3]).max() == 0
    assert 0 < counts["accepted"] < counts["drafted"] and alone["accepted"] > 0 and preemptions.call_count > 0


@pytest.mark.skipif(not GPU, reason="a CPU's worker process cannot schedule ahead")
def test_drafts_are_scheduled_ahead_for_a_worker_in_a_process_of_its_own(tmp_path):
    """That is how verl runs vLLM. Another thread then sends each step's output."""
    model = learner(tmp_path, ExecutionSpec(), vocab_size=VOCABULARY)
    requests = [(prompt, 80, {"temperature": 0.2}) for prompt in random_prompts([20, 50], VOCABULARY) * 2]
    with engine(tmp_path, speculative_config=dict(SUFFIXES), distributed_executor_backend="mp") as llm:
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        with mock.patch.object(scheduler, "update_from_output", wraps=scheduler.update_from_output) as update:
            samples = sample_vllm(llm, requests)
    steps = [tokens for call in update.call_args_list for tokens in call.args[1].sampled_token_ids]
    assert scheduler.scheduler_config.async_scheduling and max(map(len, steps)) > 1
    assert gaps(model, samples, 0.2).max() == 0


@pytest.mark.parametrize(
    ("family", "settings", "ahead"),
    [
        ("qwen3_moe", {}, True),
        ("qwen3_moe", {"async_scheduling": False}, False),
        ("qwen3_moe", {"speculative_config": NGRAM}, False),
        ("gpt_oss", {}, False),
        ("qwen3_next", {}, False),
    ],
)
def test_our_drafter_keeps_asynchronous_scheduling_on_where_it_is_exact(tmp_path, family, settings, ahead):
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    learner(tmp_path, ExecutionSpec(), family)
    common = {"quantization": record.METHOD, "skip_tokenizer_init": True, "max_model_len": 512}
    settings = settings | {"speculative_config": dict(settings.get("speculative_config", SUFFIXES))}
    with mock.patch.object(type(current_platform), "check_and_update_config"):  # a CPU's would switch it off
        config = EngineArgs(str(tmp_path), **common | settings).create_engine_config()
        config.__post_init__()  # as an engine core's process does
    assert config.scheduler_config.async_scheduling == ahead


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="a GPU replays the graphs themselves")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_each_step_has_the_tensors_and_kernels_that_its_graph_would_have_captured(tmp_path, family):
    """The runner chooses graphs and pads as on a GPU, and then runs the model eagerly."""
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import get_forward_context

    model, seen = learner(tmp_path, ExecutionSpec(), family, vocab_size=VOCABULARY), []
    requests = [(prompt, 14, {"temperature": 1.0}) for prompt in random_prompts([3, 20, 40, 58, 70], VOCABULARY)]

    def note(*arguments):
        context = get_forward_context()
        layers = [batch.sequences for batch in context.attn_metadata.values()]
        tensors = [(x.data_ptr(), x.shape) for own in layers for x in (own.query_starts, own.key_counts, own.keys)]
        assert context.cudagraph_runtime_mode == CUDAGraphMode.FULL
        seen.append((context.batch_descriptor, layers[0].longest_query > 1, tensors))

    with engine(tmp_path, speculative_config=dict(NGRAM)) as llm, verification() as counts:
        runner = worker_of(llm).model_runner
        dispatcher, config = runner.cudagraph_dispatcher, runner.compilation_config
        config.cudagraph_capture_sizes, config.max_cudagraph_capture_size = [1, 2, 4, 8, 16, 96], 96
        dispatcher.initialize_cudagraph_keys(CUDAGraphMode.FULL_DECODE_ONLY, runner.uniform_decode_query_len)
        runner.get_model().register_forward_pre_hook(note)
        for graph in dispatcher.cudagraph_keys[CUDAGraphMode.FULL]:
            runner._dummy_run(graph.num_tokens, CUDAGraphMode.FULL, uniform_decode=graph.uniform)
        captured, seen[:] = list(seen), []
        samples = sample_vllm(llm, requests) + sample_vllm(llm, requests[:1])
    assert all(step in captured for step in seen) and counts["accepted"] > 0
    assert {(graph.uniform, prefill) for graph, prefill, _ in seen} == {(True, False), (False, True)}
    assert gaps(model, samples).max() == 0


@pytest.mark.skipif(not GPU, reason="takes the CPU too long")
@pytest.mark.parametrize("drafts", [NGRAM, SUFFIXES], ids=["ngram", "suffixes"])
def test_50_000_tokens_at_the_released_widths(tmp_path, drafts):
    model = learner(tmp_path, ExecutionSpec(), **QWEN3_30B_WIDTHS | {"num_experts": 16}, vocab_size=64)
    prompts = random_prompts([3000, *torch.randint(1, 900, (99,)).tolist()], 64)
    requests = [(prompt, 300 + 5 * index, {"temperature": 0.5}) for index, prompt in enumerate(prompts)]
    room = {"kv_cache_memory_bytes": 1 << 30, "max_model_len": 4096, "max_num_seqs": 128, "max_num_batched_tokens": 512}
    with engine(tmp_path, speculative_config=dict(drafts), **room) as llm, verification() as counts:
        # In batches that leave rows for drafts.
        samples = [one for first in range(4) for one in sample_vllm(llm, requests[first::4])]
    gap = gaps(model, samples, 0.5)
    print(f"speculation: {int((gap != 0).sum())} of {len(gap)} tokens differ, {counts}")
    assert gap.max() == 0 and len(gap) >= 50_000 and counts["accepted"] > 1000


@pytest.mark.parametrize("drafts", [NGRAM, SUFFIXES], ids=["ngram", "suffixes"])
@pytest.mark.parametrize(
    ("family", "alignment", "ranks", "message"),
    [
        ("qwen3_moe", "experts", 1, "method={method} needs"),
        ("qwen3_moe", "strict", 2, "speculative_config is not supported with .* data_parallel_size=2"),
    ],
    ids=["experts", "data_parallel"],
)
def test_it_is_refused_where_it_would_not_be_exact(tmp_path, drafts, family, alignment, ranks, message):
    from vllm import EngineArgs

    learner(tmp_path, ExecutionSpec(alignment=alignment), family)
    common = {"quantization": record.METHOD, "skip_tokenizer_init": True, "max_model_len": 512}
    arguments = EngineArgs(str(tmp_path), speculative_config=dict(drafts), data_parallel_size=ranks, **common)
    with pytest.raises(ValueError, match=message.format(**drafts)):
        arguments.create_engine_config()
