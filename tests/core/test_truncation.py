"""The truncation's definition, its kernels' compilation, and the requests that leave it."""

import random

import pytest
import torch
import transformers
from compiler import compile_only
from helpers import same_bits

from nvfp4_plugins.learners.requests import foreign_settings
from nvfp4_plugins.ops import strict, truncation
from nvfp4_plugins.truncation import Truncation


@pytest.mark.parametrize("seed", range(20))
def test_it_keeps_what_transformers_keeps_and_the_learner_has_the_samplers_bits(seed):
    chance = random.Random(seed)
    case = Truncation(*(chance.choice(values) for values in ([0, 0.02], [0, 2, 30, 999], [1, 0.3, 0.95])))
    # Without ties, which transformers' top-p splits.
    values = (torch.arange(-100, 101) * chance.choice([1 / 64, 1 / 8])).bfloat16()
    logits = torch.stack([values[torch.randperm(len(values))] for _ in range(4)]).requires_grad_()
    want = tempered = logits.float() / torch.tensor([[0.7]])
    for warper, value in zip(("MinP", "TopK", "TopP"), (float(case.min_p), case.top_k or 999, case.top_p)):
        want = getattr(transformers, f"{warper}LogitsWarper")(value)(None, want)
    settings = {name: torch.full((4,), value) for name, value in case.settings().items()}
    kept = truncation.truncate(tempered.detach().clone(), **settings)
    assert same_bits(kept, want)

    labels = kept.softmax(1).multinomial(1)
    got = truncation.scorer(case)(logits, labels[:, 0], 0.7)[0]
    assert same_bits(got, strict.log_softmax(kept).gather(1, labels)[:, 0])
    gradients = (torch.autograd.grad(x.sum(), logits)[0] for x in (got, want.log_softmax(1).gather(1, labels)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0.02)


def test_the_kernels_compile_for_a_whole_vocabulary(monkeypatch):
    from nvfp4_plugins.kernels import truncation as kernels

    compiled = compile_only(monkeypatch, 90)
    logits, values = torch.empty(64, 151936, device="meta"), torch.empty(64, device="meta")
    kernels.truncate(logits, values, values.int(), values)
    kernels.score(logits.bfloat16(), values.long(), 0.7, 151669, values, values.int(), values)
    kernels.score_backward(values, values, logits.bfloat16(), values.long(), *[values] * 4, 0.7, 151669)
    assert [kernel.metadata.enable_fp_fusion for kernel in compiled[:2]] == [False, False] and len(compiled) == 3


def test_a_request_is_foreign_by_each_setting_that_changes_its_distribution():
    usual = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "repetition_penalty": 1.0, "stop": ["x"], "bad_words": []}
    assert foreign_settings(usual, 0.7, Truncation(top_p=0.9)) == []
    changed = usual | {"presence_penalty": 0.5, "logit_bias": {3: 1}, "top_p": None}
    want = ["presence_penalty=0.5", "logit_bias={3: 1}", "top_p=1.0"]
    assert foreign_settings(changed, 0.7, Truncation(top_p=0.9)) == want
