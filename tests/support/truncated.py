"""Truncated sampling in the engines, against a learner that rebuilds it."""

import functools
from unittest import mock

import torch
from learning import gaps, prompts

from nvfp4_plugins.models import strict
from nvfp4_plugins.ops.truncation import scorer
from nvfp4_plugins.truncation import Truncation

CASES = [Truncation(top_p=0.8), Truncation(top_k=20), Truncation(min_p=0.5), Truncation(0.1, 50, 0.9), Truncation()]


def truncated_gaps(model, samples, temperature, truncation):
    with mock.patch.object(strict, "score", functools.partial(strict.score, scorer=scorer(truncation))):
        return gaps(model, samples, temperature)


def sample_vllm(llm, requests):
    """Each request is a prompt, a number of tokens and its sampling settings. Returns what `engines.sample` does."""
    from vllm import SamplingParams

    common = {"logprobs": 0, "ignore_eos": True, "detokenize": False}
    settings = [SamplingParams(max_tokens=tokens, **common, **own) for _, tokens, own in requests]
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt, *_ in requests], settings, use_tqdm=False)
    return [
        ([*prompt, *out.token_ids], [step[token].logprob for token, step in zip(out.token_ids, out.logprobs)])
        for (prompt, *_), out in zip(requests, (output.outputs[0] for output in outputs))
    ]


def sample_sglang(started, requests):
    settings = [{"max_new_tokens": tokens, "ignore_eos": True, **own} for _, tokens, own in requests]
    inputs = [prompt for prompt, *_ in requests]
    outputs = started.generate(None, settings, input_ids=inputs, return_logprob=True)
    columns = (list(zip(*output["meta_info"]["output_token_logprobs"])) for output in outputs)
    return [([*prompt, *ids], list(logprobs)) for prompt, (logprobs, ids, _) in zip(inputs, columns)]


def assert_truncation_is_shared(model, sample, engine):
    """A batch has every kind of truncation, and none. The second also has a greedy request."""
    prompt, temperature = prompts()[1], 0.7
    requests = [(prompt, 12, {"temperature": temperature, **case.settings()}) for case in CASES]
    *samples, greedy = sample(engine, requests) + sample(engine, [*requests, (prompt, 12, {"temperature": 0})])
    for case, own in zip(CASES * 2, samples, strict=True):
        assert truncated_gaps(model, [own], temperature, case).max() == 0, case
        assert (gaps(model, [own], temperature).median() > 0.01) == bool(case.settings()), case
    assert gaps(model, [greedy]).max() == 0
    ids = torch.tensor([greedy[0]], device=model.device)
    with torch.no_grad():
        logits = model(ids[:, :-1]).logits[0, -12:]
    assert torch.equal(logits.gather(1, ids[0, -12:, None])[:, 0], logits.amax(1))
