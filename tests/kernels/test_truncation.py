import pytest
import torch
from helpers import DEVICE, GPU, randn, relative_error, same_bits

from nvfp4_plugins.ops import strict, truncation
from nvfp4_plugins.reference import truncation as reference
from nvfp4_plugins.truncation import Truncation

ROWS, VOCABULARY, LIMIT = (512, 151936, 151669) if GPU else (3, 9001, 8990)
CASES = [Truncation(top_p=0.95), Truncation(top_k=20), Truncation(min_p=0.05), Truncation(0.001, 50, 0.9)]


def per_row(case, rows):
    return {name: torch.full((rows,), value, device=DEVICE) for name, value in case.settings().items()}


def in_reference(logits, top_k=None, top_p=None, min_p=None):
    reference.truncate(logits := logits.clone(), min_p, top_k, top_p)
    return logits


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_learner_has_the_samplers_bits_and_the_gradient_of_its_distribution(case, temperature):
    """The rows go from flat to peaked."""
    logits = (randn(ROWS, VOCABULARY) * torch.linspace(0.5, 6, ROWS, device=DEVICE)[:, None]).bfloat16()
    tempered = logits.float() / torch.full((ROWS, 1), temperature, device=DEVICE)
    tempered[:, LIMIT:] = -torch.inf
    kept = truncation.truncate(tempered.clone(), **per_row(case, ROWS))
    # A GPU's exponential is approximate, which can move a threshold that all but meets its goal.
    assert (kept != in_reference(tempered, **per_row(case, ROWS))).any(1).sum() <= ROWS // 100
    sampled = strict.log_softmax(kept)
    labels = sampled.exp().multinomial(1)[:, 0]
    got = truncation.score(logits.requires_grad_(), labels, temperature, LIMIT, truncation=case)
    whole = strict.score(logits, labels, temperature, LIMIT)
    assert same_bits(got[0], sampled.gather(1, labels[:, None])[:, 0]) and same_bits(got[1], whole[1])
    assert (got[0] - whole[0]).median() > 0

    wide = logits.detach().double().requires_grad_()
    x = wide[:, :LIMIT] / temperature
    chosen = x.masked_fill(kept[:, :LIMIT].isneginf(), -torch.inf).log_softmax(1).gather(1, labels[:, None])[:, 0]
    want = chosen, -(x.softmax(1) * x.log_softmax(1)).sum(1)
    assert (got[0] - want[0]).abs().max() < 2e-5
    grads = torch.randn(2, ROWS, device=DEVICE).unbind()
    assert relative_error(*torch.autograd.grad(got, logits, grads), *torch.autograd.grad(want, wide, grads)) < 4e-3


def test_each_row_has_its_own_settings_and_ties_are_kept():
    logits = (randn(6, VOCABULARY).float() * 6).round() / 2
    logits[5, 7:] = -torch.inf
    settings = {
        "top_k": torch.tensor([VOCABULARY, 1, 9, 0, 1 << 30, 20], dtype=torch.int32, device=DEVICE),
        "top_p": torch.tensor([1, 1, 1, 1e-9, 0.5, 1], device=DEVICE),
        "min_p": torch.tensor([0, 0, 0, 0, 0.01, 0], device=DEVICE),
    }
    kept = truncation.truncate(logits.clone(), **settings)
    assert same_bits(kept, in_reference(logits, **settings)) and same_bits(kept[[0, 5]], logits[[0, 5]])
    assert torch.equal(kept[2].isfinite(), logits[2] >= logits[2].topk(9).values[-1])
    assert torch.equal(kept[3].isfinite(), logits[3] == logits[3].max())


def test_the_search_ends_on_any_row():
    """An engine measures its memory with junk for logits."""
    logits = randn(5, VOCABULARY).float()
    logits[0], logits[1], logits[2], logits[3, 5], logits[4, ::2] = torch.nan, -torch.inf, 0, torch.inf, torch.nan
    kept = truncation.truncate(logits, **per_row(CASES[-1], 5))
    assert (kept[2] == 0).all() and kept[3, 5] == torch.inf


def test_a_dropped_label_is_scored_as_one_more_kept_token():
    logits = randn(ROWS, VOCABULARY).requires_grad_()
    labels, case = logits.argmin(1), Truncation(top_k=5)
    got = truncation.score(logits, labels, truncation=case)[0]
    wide = logits.detach().double().requires_grad_()
    kept = (wide >= wide.topk(5).values[:, -1:]).scatter(1, labels[:, None], True)
    want = wide.masked_fill(~kept, -torch.inf).log_softmax(1).gather(1, labels[:, None])[:, 0]
    assert (got - want).abs().max() < 2e-5
    assert relative_error(*torch.autograd.grad(got.sum(), logits), *torch.autograd.grad(want.sum(), wide)) < 4e-3
