"""n-gram speculation under strict alignment, in real vLLM."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
from engines import engine
from helpers import DEVICE, GPU
from learning import gaps, learner, random_prompts
from tiny import QWEN3_30B_WIDTHS
from truncated import sample_vllm, truncated_gaps

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.samplers.vllm.seams import has_v1_runner
from nvfp4_plugins.truncation import Truncation

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
VOCABULARY = 8
"""So few ids that every token has been seen before, and many drafts are right."""
pytestmark = pytest.mark.skipif(not has_v1_runner(), reason="needs vLLM's V1 runner")


@contextlib.contextmanager
def verification(biased=False):
    """Counts the drafted tokens and the accepted ones. The control draws again wherever it has missed the draft."""
    from nvfp4_plugins.samplers.vllm import speculation

    counts, processed, draw, output = Counter(), speculation._processed, speculation._draw, speculation.SamplerOutput
    last = []

    def note_drafts(verifier, drafts, *rest):
        last[:] = [drafts]
        counts["drafted"] += sum(drafts.num_draft_tokens)
        return processed(verifier, drafts, *rest)

    def draw_twice(*arguments):
        tokens, *rest = draw(*arguments)
        rows, wanted = last[0].target_logits_indices, last[0].draft_token_ids
        tokens[rows] = torch.where(tokens[rows] == wanted, tokens[rows], draw(*arguments)[0][rows])
        return tokens, *rest

    def note_output(kept, logprobs):
        counts["accepted"] += int((kept[:, 1:] >= 0).sum())
        return output(kept, logprobs)

    changes = {"_processed": note_drafts, "_draw": draw_twice if biased else draw, "SamplerOutput": note_output}
    with mock.patch.multiple(speculation, **changes):
        yield counts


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


@pytest.mark.skipif(not GPU, reason="takes the CPU too long")
def test_50_000_tokens_at_the_released_widths(tmp_path):
    model = learner(tmp_path, ExecutionSpec(), **QWEN3_30B_WIDTHS | {"num_experts": 16}, vocab_size=64)
    prompts = random_prompts([3000, *torch.randint(1, 900, (99,)).tolist()], 64)
    requests = [(prompt, 300 + 5 * index, {"temperature": 0.5}) for index, prompt in enumerate(prompts)]
    room = {"kv_cache_memory_bytes": 1 << 30, "max_model_len": 4096, "max_num_seqs": 64, "max_num_batched_tokens": 512}
    with engine(tmp_path, speculative_config=dict(NGRAM), **room) as llm, verification() as counts:
        samples = sample_vllm(llm, requests)
    gap = gaps(model, samples, 0.5)
    print(f"speculation: {int((gap != 0).sum())} of {len(gap)} tokens differ, {counts}")
    assert gap.max() == 0 and len(gap) >= 50_000 and counts["accepted"] > 1000


@pytest.mark.parametrize(("family", "alignment"), [("qwen3_moe", "experts"), ("qwen3_next", "strict")])
def test_it_is_refused_where_it_would_not_be_exact(tmp_path, family, alignment):
    from vllm import EngineArgs

    learner(tmp_path, ExecutionSpec(alignment=alignment), family)
    common = {"quantization": record.METHOD, "skip_tokenizer_init": True, "max_model_len": 512}
    with pytest.raises(ValueError, match="method=ngram needs"):
        EngineArgs(str(tmp_path), speculative_config=dict(NGRAM), **common).create_engine_config()
