import pytest
import torch
from helpers import DEVICE, GPU, randn, relative_error, same_bits, share_equal

from nvfp4_plugins.operands import SigmoidScores
from nvfp4_plugins.ops import strict
from nvfp4_plugins.reference import strict as reference

COUNTS = [1, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 1024] if GPU else [1, 17]
TOTAL = 4096 if GPU else 70


def assert_rows_are_independent(run, *inputs):
    whole = run(*inputs)
    for count in COUNTS:
        chosen = torch.randperm(len(whole), device=DEVICE)[:count]
        assert same_bits(run(*(x[chosen] for x in inputs)), whole[chosen]), count
    return whole


@pytest.mark.parametrize(
    ("n", "k"), [(4096, 2048), (512, 2048), (2048, 4096), (128, 2048), (49155, 1024), (1, 80)] if GPU else [(33, 80)]
)
def test_linear(n, k):
    x, weight, bias = randn(TOTAL, k, spread=1.0), randn(n, k), randn(n) if n % 2 else None
    got = assert_rows_are_independent(lambda x: strict.linear(x, weight, bias), x)
    assert share_equal(got, reference.linear(x, weight, bias)) > 0.99


@pytest.mark.parametrize("width", [128, 576, 2048])
def test_rms_norm(width):
    x, weight = randn(TOTAL, width, spread=2.0), randn(width)
    got = assert_rows_are_independent(lambda x: strict.rms_norm(x, weight, 1e-6), x)
    assert share_equal(got, reference.rms_norm(x, weight, 1e-6)) > 0.9999


def test_rms_norm_of_extreme_rows():
    x, weight = randn(5, 576), randn(576)
    x[0], x[1], x[2], x[3, 0], x[4, 0] = 0, x[1] * 1e-36, x[2] * 1e17, 1e9, torch.inf
    got, want = strict.rms_norm(x, weight, 1e-6), reference.rms_norm(x, weight, 1e-6)
    assert share_equal(got[:4], want[:4]) > 0.999 and got[4].isnan().all()


@pytest.mark.parametrize(("size", "half"), [(64, 32), (128, 32), (80, 20)])
def test_rope(size, half):
    inputs = randn(TOTAL, 9, size), randn(TOTAL, half), randn(TOTAL, half)
    assert same_bits(assert_rows_are_independent(strict.rope, *inputs), reference.rope(*inputs))


@pytest.mark.parametrize(("experts", "k", "renormalize"), [(128, 8, True), (60, 4, False)])
def test_top_k_breaks_ties_towards_the_lower_id(experts, k, renormalize):
    logits = (randn(TOTAL, experts) * 4).round() / 4
    logits[0], logits[0, ::2] = 0.0, -0.0
    want = reference.top_k(logits, k, renormalize)
    weights = assert_rows_are_independent(lambda x: strict.top_k(x, k, renormalize)[0], logits)
    assert torch.equal(strict.top_k(logits, k, renormalize)[1], want[1]) and want[1][0].tolist() == list(range(k))
    assert share_equal(weights, want[0]) > 0.9999
    junk = strict.top_k(torch.full_like(logits[:1], float("nan")), k, renormalize)[1]
    assert junk.tolist() == [list(range(k))]


@pytest.mark.parametrize(("experts", "groups", "renormalize"), [(128, (1, 1), True), (60, (3, 2), False)])
def test_top_k_by_sigmoid(experts, groups, renormalize):
    logits = torch.randn(TOTAL, experts, device=DEVICE)
    sigmoid = SigmoidScores(randn(experts).float() / 10, *groups, 1.8)
    logits[0] -= 60
    want = reference.top_k(logits, 8, renormalize, sigmoid)
    weights = assert_rows_are_independent(lambda x: strict.top_k(x, 8, renormalize, sigmoid)[0], logits)
    assert torch.equal(strict.top_k(logits, 8, renormalize, sigmoid)[1], want[1])
    assert share_equal(weights, want[0]) > 0.9999
    assert not torch.equal(strict.top_k(logits, 8, renormalize, sigmoid._replace(bias=None))[1], want[1])


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize(("vocab", "limit"), [(151936, 151669), (49155, 49155)] if GPU else [(9001, 8990)])
def test_the_learners_score_is_the_samplers_log_softmax(vocab, limit, temperature):
    count = 2048 if GPU else 5
    logits, labels = (randn(count, vocab) * 4).requires_grad_(), torch.randint(limit, (count,), device=DEVICE)
    got = strict.score(logits, labels, temperature, limit)
    sampled = logits.detach().float() / torch.full((count, 1), temperature, device=DEVICE)
    sampled[:, limit:] = -torch.inf
    assert same_bits(got[0], strict.log_softmax(sampled).gather(-1, labels[:, None])[:, 0])
    assert not same_bits(got[0], strict.score(logits, labels, temperature, limit // 2)[0])

    wide = logits.detach().double().requires_grad_()
    logprobs = (wide[:, :limit] / temperature).log_softmax(-1)
    want = logprobs.gather(-1, labels[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)
    assert all((a - b).abs().max() < 2e-5 for a, b in zip(got, want))
    grads = torch.randn(2, count, device=DEVICE).unbind()
    assert relative_error(*torch.autograd.grad(got, logits, grads), *torch.autograd.grad(want, wide, grads)) < 4e-3
