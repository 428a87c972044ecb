from itertools import accumulate

import pytest
import torch
from helpers import DEVICE, GPU, needs_gpu, randn, relative_error, same_bits, share_equal

from nvfp4_plugins.kernels import launch
from nvfp4_plugins.operands import KvCache, SigmoidScores
from nvfp4_plugins.ops import strict
from nvfp4_plugins.reference import strict as reference
from nvfp4_plugins.sequences import Sequences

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


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def packed(lengths):
    starts = [0, *accumulate(lengths)]
    return Sequences(ints(starts), ints(lengths), ints(starts[:-1]), max(lengths))


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 4, 128), (9, 3, 80), (4, 4, 32)] if GPU else [(3, 1, 24)])
def test_attention_is_the_same_packed_chunked_and_decoded(heads, kv_heads, size):
    lengths = [8192, 1, 1023, 1025, 2050, 64] if GPU else [1030, 1, 70]
    q, k, v = (randn(sum(lengths), n, size) * 2 for n in (heads, kv_heads, kv_heads))
    sequences, scale = packed(lengths), size**-0.5
    whole, want = strict.attention(q, k, v, sequences, scale), torch.empty_like(q)
    reference.attention(q, k, v, sequences, scale, want)
    assert relative_error(whole, want) < 3e-3

    width, starts = -(-max(lengths) // 64), sequences.keys.tolist()
    table = torch.randperm(len(lengths) * width, device=DEVICE).int().view(-1, width)
    caches = torch.full((table.numel(), kv_heads, 64, 2 * size), torch.nan, dtype=q.dtype, device=DEVICE)
    # As newer vLLM lays it out, or as SGLang does.
    caches = KvCache(*caches.transpose(1, 2).chunk(2, -1) if size == 128 else caches.view(2, -1, 64, kv_heads, size))

    def check(spans):
        """Each span is (sequence, first query, end)."""
        which, ends = [s for s, _, _ in spans], [end for _, _, end in spans]
        owner = torch.cat([torch.full((b - a,), s) for s, a, b in spans]).to(DEVICE)
        position = torch.cat([torch.arange(a, b) for _, a, b in spans]).to(DEVICE)
        rows, slots = ints(starts)[owner] + position, table[owner, position // 64].long() * 64 + position % 64
        sizes = [b - a for _, a, b in spans]
        batch, out = Sequences(ints([0, *accumulate(sizes)]), ints(ends), table[which], max(sizes)), q[rows] * torch.nan
        strict.paged_attention(q[rows], k[rows], v[rows], caches, slots, batch, scale, out)
        assert same_bits(out, whole[rows])

    cuts = [length * 2 // 3 for length in lengths]
    check([(s, 0, cut) for s, cut in enumerate(cuts)])
    check([(s, cut, length) for s, (cut, length) in enumerate(zip(cuts, lengths))])
    # Decoding beside more short prefills than the launch expects.
    check([(0, 1024, 1025), *((0, first, first + 2) for first in range(0, 40, 2)), (2, 9, 10)])
    for count in [1, 7, 64, 200, 600, 2500] if GPU else [4]:
        spans = [(s, int(torch.randint(lengths[s], ()))) for s in torch.randint(len(lengths), (count,)).tolist()]
        check([(s, position, position + 1) for s, position in [*spans, (0, lengths[0] - 1), (0, 1023), (0, 1024)]])


@pytest.mark.parametrize(("splits", "lead"), [(64, 1), (3, 4), (2, 8), (1, 1)])
def test_any_split_of_a_long_sequences_keys_gives_the_same_bits(monkeypatch, splits, lead):
    """Its keys reach past the short segments. The two last queries take the prefill kernel, which splits nothing."""
    monkeypatch.setattr(launch, "decode_splits", lambda programs: (splits, lead))
    q, caches, table = randn(2, 2, 16) * 2, KvCache(*randn(2, 82, 64, 1, 16)), ints([list(range(82))])

    def attend(q):
        out, nowhere = q * torch.nan, torch.full((len(q),), -1, device=DEVICE)
        batch = Sequences(ints([0, len(q)]), ints([5200]), table, len(q))
        strict.paged_attention(q, q[:, :1], q[:, :1], caches, nowhere, batch, 0.25, out)
        return out

    assert same_bits(attend(q[1:]), attend(q)[1:])


@needs_gpu
@pytest.mark.parametrize("size", [128, 80])
def test_attention_gradients(size):
    lengths = [700, 1, 1300]
    inputs = [randn(sum(lengths), n, size).requires_grad_() for n in (32, 4, 4)]
    out = strict.attention(*inputs, packed(lengths), 0.1)
    grad = randn(*out.shape)
    want = reference.attention_backward(grad, *inputs, packed(lengths), 0.1, out, None)
    assert all(relative_error(a, b) < 6e-3 for a, b in zip(torch.autograd.grad(out, inputs, grad), want))
