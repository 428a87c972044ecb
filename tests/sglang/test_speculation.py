"""Speculation under strict alignment, in real SGLang."""

import re
import runpy

import pytest
import torch
from clusters import QUICKSTART
from helpers import DEVICE, GPU
from learning import gaps, learner, optimizer_step, random_prompts, stream
from sglang_engines import engine, reload, resolved, sample, update
from tiny import tiny_model
from truncated import sample_sglang, truncated_gaps

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.samplers.sglang import arguments
from nvfp4_plugins.samplers.sglang.patch_points import can_speculate
from nvfp4_plugins.standins.environment import SGLANG_ARGUMENTS
from nvfp4_plugins.truncation import Truncation

DRAFTS = {"speculative_algorithm": "NVFP4_SUFFIX"}
VOCABULARY, TEMPERATURE = 14, 0.2
"""So few ids, and so cold, that many drafts are right."""
pytestmark = pytest.mark.skipif(not can_speculate(), reason="needs SGLang 0.5.12")


def watched_engine(folder, **more):
    from sglang_drafts import Engine

    room = {"max_running_requests": 32, "decode_log_interval": 5, **({"cuda_graph_bs": [2, 8, 32]} if GPU else {})}
    return engine(folder, kind=Engine, disable_overlap_schedule=False, **DRAFTS, **room, **more)


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    torch.manual_seed(0)
    model = learner(folder := tmp_path_factory.mktemp("model"), ExecutionSpec(), vocab_size=VOCABULARY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY", "1")  # SGLang counts its slots after every step
        with watched_engine(folder, random_seed=0) as started:
            yield model, started


def groups(tokens, samples=4, lengths=(50, 110), **settings):
    """Requests for several samples of each prompt, which cross a page and end at different steps."""
    prompts, settings = random_prompts(lengths, VOCABULARY), {"temperature": TEMPERATURE, **settings}
    return [(prompt, tokens + 3 * index, settings) for prompt in prompts for index in range(samples)]


def accepted(report):
    return sum(count for *_, count in report["drafted"])


def assert_accepts_and_rejects(report):
    assert 0 < accepted(report) < sum(len(draft) for _, draft, _ in report["drafted"])
    assert all(step["graph"] == GPU for step in report["steps"])


@torch.no_grad()
def surprise(model, samples, report):
    """In standard deviations: how much more often than under the policy a drafted token was sampled."""
    policies, excess, variance = {}, 0, 0
    for sequence, _ in samples:
        policy = (model(torch.tensor([sequence], device=DEVICE)).logits[0].float() / TEMPERATURE).softmax(-1).tolist()
        policies |= {tuple(sequence[: end + 1]): row for end, row in enumerate(policy)}
    for text, draft, count in report["drafted"]:
        for place, token in enumerate(draft[: count + 1]):
            chance = policies[tuple(text + draft[:place])][token]
            excess, variance = excess + (place < count) - chance, variance + chance * (1 - chance)
    return excess / variance**0.5


@pytest.mark.extended
def test_the_gap_is_0_and_the_distribution_is_the_policys(serving):
    (model, started), requests = serving, groups(80)
    with started.watch() as report:
        samples = sample_sglang(started, requests)
    with started.watch(leniency=0.4) as lenient:
        control = sample_sglang(started, requests)
    scores = surprise(model, samples, report), surprise(model, control, lenient)
    print(f"{accepted(report)} of {sum(len(draft) for _, draft, _ in report['drafted'])} accepted, surprise {scores}")
    assert_accepts_and_rejects(report)
    assert [len(logprobs) for _, logprobs in samples] == [tokens for _, tokens, _ in requests]
    assert gaps(model, samples, TEMPERATURE).max() == 0 < gaps(model, control, TEMPERATURE).max()
    assert accepted(report) > 50 and abs(scores[0]) < 3.5 and scores[1] > 4.5

    # The pages that a response leaves in the radix cache hold no key of a rejected token.
    settings = {"temperature": TEMPERATURE, "max_new_tokens": 4, "ignore_eos": True}
    output = started.generate(None, settings, input_ids=samples[0][0], return_logprob=True)
    logprobs, ids, _ = zip(*output["meta_info"]["output_token_logprobs"])
    assert output["meta_info"]["cached_tokens"] == 128
    assert gaps(model, [([*samples[0][0], *ids], logprobs)], TEMPERATURE).max() == 0


@pytest.mark.extended
def test_each_row_is_sampled_with_its_own_requests_settings(serving):
    model, started = serving
    cases = (0.3, Truncation(top_p=0.8)), (0.7, Truncation(top_k=3)), (0.5, Truncation(min_p=0.5)), (1, Truncation())
    (prompt,) = random_prompts([40], VOCABULARY)
    requests = [(prompt, 40, {"temperature": temperature, **case.settings()}) for temperature, case in cases]
    requests.append((prompt, 40, {"temperature": 1.0, "logit_bias": {"5": 100}}))
    with started.watch(script=[5, 5, 5, *prompt]) as report:
        *samples, biased = sample_sglang(started, requests)
    assert_accepts_and_rejects(report)
    for (temperature, case), own in zip(cases, samples, strict=True):
        assert truncated_gaps(model, [own], temperature, case).max() == 0, case
        assert (gaps(model, [own], temperature).max() > 0) == bool(case.settings()), case
    assert biased[0][40:] == [5] * 40


@pytest.mark.extended
def test_a_draft_ends_at_a_stop_token_the_length_limit_and_the_page(serving):
    """The drafts are the greedy response itself, so all their tokens are right."""
    model, started = serving

    def respond(prompt, script, **settings):
        with started.watch(script=script) as report:
            wanted = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [3, 4]}
            output = started.generate(None, {"temperature": 0, **settings}, input_ids=prompt, **wanted)
        facts = output["meta_info"]
        lists = (facts[f"output_{kind}_logprobs"] for kind in ("token", "top", "token_ids"))
        return list(zip(output["output_ids"], *lists, strict=True)), facts, report["drafted"]

    for prompt in random_prompts([55] * 30, VOCABULARY):
        plain, *_ = respond(prompt, [], max_new_tokens=18, ignore_eos=True)
        script = [token for token, *_ in plain]
        if script[2] not in script[:2] and model.config.eos_token_id not in script[:3]:
            break
    else:
        pytest.fail("no response would stop at its third token")
    whole, facts, drafted = respond(prompt, script + [0] * 4, max_new_tokens=18, ignore_eos=True)
    assert whole == plain and facts["finish_reason"]["type"] == "length" and facts["spec_num_correct_drafts"] == 13
    assert [(len(text), len(draft), count) for text, draft, count in drafted] == [
        (56, 4, 4), (61, 3, 3), (65, 4, 4), (70, 2, 2),
    ]  # fmt: skip
    stopped, facts, drafted = respond(prompt, script, max_new_tokens=18, stop_token_ids=[script[2]])
    assert stopped == plain[:3] and facts["finish_reason"]["matched"] == script[2] and len(drafted[0][1]) == 4


@pytest.mark.extended
def test_penalties_and_large_batches_get_no_drafts(serving):
    model, started = serving
    with started.watch(script=[5] * 30) as report:
        ((penalized, _),) = sample(started, [[5, 6]], 30, 0, frequency_penalty=2)
    assert not report["drafted"] and len(set(penalized[2:])) == VOCABULARY
    with started.watch(largest_batch=3) as report:
        samples = sample_sglang(started, groups(20, 6, [30]))
    assert max(step["batch"] for step in report["steps"] if step["drafted"]) <= 3
    assert gaps(model, samples, TEMPERATURE).max() == 0


@pytest.mark.extended
def test_retracted_requests_and_new_weights_keep_the_gap_at_0(serving, tmp_path):
    model, started = serving
    for send in (lambda: update(started, stream(model)), lambda: reload(started, tmp_path)):
        optimizer_step(model)
        model.save_pretrained(tmp_path)
        assert gaps(model, sample_sglang(started, groups(8, 1)), TEMPERATURE).max() > 0
        with started.watch() as report:
            assert send() is None
        assert report["entries"] == 0
        with started.watch(retract=True) as report:
            samples = sample_sglang(started, groups(24, lengths=[50]))
        assert_accepts_and_rejects(report)
        assert max(step["retractions"] for step in report["steps"]) > 0
        assert gaps(model, samples, TEMPERATURE).max() == 0


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs two ranks")
def test_two_ranks_with_the_8_bit_cache_and_a_grammar(tmp_path):
    model = learner(tmp_path, ExecutionSpec(kv_cache="int8"), vocab_size=VOCABULARY)
    runpy.run_path(QUICKSTART / "echo_task.py")["write_tokenizer"](tmp_path)
    with watched_engine(tmp_path, tp_size=2, skip_tokenizer_init=False, grammar_backend="xgrammar") as started:
        with started.watch() as report:
            samples = sample_sglang(started, groups(30))
        with started.watch(script=[5] * 12) as constrained:
            text = started.generate("?1", {"regex": "(12|345){3}", "max_new_tokens": 12})["text"]
    assert_accepts_and_rejects(report)
    assert gaps(model, samples, TEMPERATURE).max() == 0
    assert re.fullmatch("(12|345){3}", text) and not constrained["drafted"]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_moe", {"speculative_algorithm": "NGRAM"}, "speculative_algorithm=NGRAM .* set it to NVFP4_SUFFIX"),
        ("qwen3_moe", {"speculative_algorithm": "EAGLE"}, "speculative_algorithm=EAGLE .* set it to NVFP4_SUFFIX"),
        ("qwen3_moe", {"speculative_eagle_topk": 4}, "speculative_eagle_topk=4 .* chains and not trees"),
        ("qwen3_moe", {"speculative_draft_model_path": "draft"}, "draft_model_path=draft .* has no draft model"),
        ("qwen3_moe", {"speculative_num_draft_tokens": 1}, "speculative_num_draft_tokens=1 .* from 2 to 64"),
        ("qwen3_moe", {"speculative_accept_threshold_acc": 0.9}, "speculative_accept_threshold_acc=0.9"),
        ("qwen3_moe", {"enable_mixed_chunk": True}, "enable_mixed_chunk=True"),
        ("qwen3_moe", {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}, "speculative_algorithm is not"),
        ("qwen3_moe", {"attention_backend": "torch_native"}, "NVFP4_SUFFIX needs strict alignment"),
        ("qwen3_moe", {"quantization": None}, "NVFP4_SUFFIX needs --quantization nvfp4_plugins"),
        ("qwen3_next", {}, "speculative_algorithm=NVFP4_SUFFIX"),
    ],
)
def test_it_is_refused_where_it_would_not_be_exact(tmp_path, family, changes, message):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    tiny_model(family).save_pretrained(tmp_path)
    given = {"quantization": record.METHOD, **DRAFTS, **({} if GPU else SGLANG_ARGUMENTS)}
    with pytest.raises(ValueError, match=message):
        resolved(model_path=str(tmp_path), **given | changes)


def test_other_releases_are_refused(monkeypatch):
    monkeypatch.setattr(arguments, "can_speculate", lambda: False)
    (feature,) = arguments.engine_features(DRAFTS, {})
    assert feature.kind == "speculative_decoding" and "use SGLang 0.5.12" in feature.remedy
