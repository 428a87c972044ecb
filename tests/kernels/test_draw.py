import pytest
import torch
from helpers import DEVICE, GPU, randn, same_bits

from nvfp4_plugins.ops import strict
from nvfp4_plugins.ops.draw import draw
from nvfp4_plugins.reference import draw as reference

LAST = 1 - 2.0**-53


def uniforms(values):
    return torch.as_tensor(values, dtype=torch.float64).to(DEVICE)


@pytest.mark.parametrize("vocab", [151936, 49155, 8192, 100] if GPU else [17000, 8192, 100])
def test_a_token_is_where_the_running_mass_passes_its_uniform(vocab):
    torch.manual_seed(0)
    rows = 512 if GPU else 6
    logits, chance = randn(rows, vocab).float() * 4, uniforms(torch.rand(rows, dtype=torch.float64))
    logits[1::2, torch.rand(vocab) < 0.9] = -torch.inf
    tokens, logprobs, ranks = draw(logits, chance)

    def at(values):
        return values.gather(-1, tokens[:, None].long())[:, 0]

    shares = logits.double().softmax(-1)
    after = at(shares.cumsum(-1))
    assert (after - at(shares) < chance + 1e-6).all() and (chance < after + 1e-6).all() and (at(shares) > 0).all()
    whole = strict.log_softmax(logits)
    assert same_bits(logprobs, at(whole)) and torch.equal(ranks, (whole >= logprobs[:, None]).sum(-1))
    assert (tokens == reference.draw(logits, chance)[0]).float().mean() > 0.99
    assert not torch.equal(tokens, draw(logits, 1 - chance)[0])


@pytest.mark.parametrize("run", [draw, reference.draw])
def test_the_extreme_uniforms_never_reach_a_masked_token(run):
    logits = torch.full((4, 17000), -torch.inf, device=DEVICE)
    logits[:, [8191, 8192]] = 0
    tokens, logprobs, ranks = run(logits, uniforms([0, 0.5 - 2.0**-40, 0.5, LAST]))
    assert tokens.tolist() == [8191, 8191, 8192, 8192] and ranks.tolist() == [2] * 4
    assert torch.allclose(logprobs.exp(), torch.tensor(0.5))


@pytest.mark.parametrize("run", [draw, reference.draw])
def test_a_broken_row_gives_a_valid_token_and_no_finite_log_probability(run):
    logits = torch.tensor([[torch.nan], [-torch.inf]], device=DEVICE).repeat(1, 100)
    tokens, logprobs, _ = run(logits, uniforms([0.3, 0.3]))
    assert ((tokens >= 0) & (tokens < 100)).all() and not logprobs.isfinite().any()
