"""The arithmetic of the 8-bit KV cache, and the learner under it."""

import pytest
import torch
from helpers import relative_error, same_bits
from paged import Paged, sampler_of
from tiny import tiny_model

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.ops import strict
from nvfp4_plugins.reference import kv_cache

FAST = ExecutionSpec.preset("fast")


@pytest.mark.parametrize("size", [16, 80, 128])
def test_the_rotation_keeps_scores_and_undoes_itself(size):
    q, k = torch.randn(2, 50, size)
    assert relative_error(kv_cache.hadamard(q) @ kv_cache.hadamard(k).T, q @ k.T) < 1e-6
    assert relative_error(kv_cache.hadamard(kv_cache.hadamard(q)), q) < 1e-6 < relative_error(kv_cache.hadamard(q), q)


def test_codes_fit_a_byte_and_are_the_nearest_at_every_magnitude():
    x = (torch.randn(2000, 64) * torch.logspace(-25, 35, 2000)[:, None]).bfloat16()
    codes, scales = kv_cache.quantize(x)
    assert (codes.abs().amax(-1) == 127).all() and same_bits(kv_cache.unpack(kv_cache.pack(codes)), codes)
    assert ((codes * scales[:, None] - x).abs() <= 0.5001 * scales[:, None].float()).all()
    x[0], x[1, 0], x[2, 0] = 0, torch.inf, torch.nan
    seen = kv_cache.as_cached(x, rotate=False, to_codes=True)
    assert not seen[0].any() and seen[1:3].isnan().all()


def attend(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(*(x.double()[None] for x in (q, k, v)), is_causal=True)


def as_fp8(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize("steady", [False, True])
@pytest.mark.parametrize("planted", [1, 2, 4, 8])
@pytest.mark.parametrize("size", [64, 128])
def test_with_very_large_key_channels_the_error_is_below_fp8s(size, planted, steady):
    """The channels are 50 times the rest, and either vary as the rest do or hold a large offset."""
    q, k, v = torch.randn(3, 4, 256, size)
    channels = torch.randperm(size)[:planted]
    k[..., channels] = k[..., channels] + 50 if steady else k[..., channels] * 50
    q, k, v = (q if steady else q / 8).bfloat16(), k.bfloat16(), v.bfloat16()
    want = attend(q, k, v)
    fp8 = relative_error(attend(q, as_fp8(k), as_fp8(v)), want)
    assert relative_error(attend(*strict.through_int8_cache(q, k, v)), want) < 0.6 * fp8
    unrotated = relative_error(attend(q, *(kv_cache.as_cached(x, False, True) for x in (k, v))), want)
    assert unrotated > 0.6 * fp8 or planted > 2


def test_gradients_pass_straight_through():
    heads = [torch.randn(2, 40, 32).bfloat16().requires_grad_() for _ in range(3)]
    grad = torch.randn(1, 2, 40, 32).double()
    got, want = (torch.autograd.grad(attend(*x), heads, grad) for x in (strict.through_int8_cache(*heads), heads))
    assert all(0 < relative_error(a, b) < 0.03 for a, b in zip(got, want))


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
@torch.no_grad()
def test_the_sampler_has_the_learners_bits_and_stays_near_stock(family):
    model, ids = tiny_model(family), torch.randint(331, (2, 70))
    stock = tiny_model(family).float()
    stock.load_state_dict(model.state_dict())
    want, paged = convert(model, FAST)(ids).logits, Paged(sampler_of(model), ids)
    assert same_bits(paged.logits([(0, 0, 69), (1, 0, 3)]), torch.cat([want[0, :69], want[1, :3]]))
    assert same_bits(paged.logits([(0, 69, 70), (1, 3, 4)]), torch.stack([want[0, 69], want[1, 3]]))
    assert paged.caches[0].keys.dtype == torch.int8
    assert not same_bits(convert(model, FAST.replace(kv_cache="bf16"))(ids).logits, want)
    # The median token, as rounding sends a few to other experts.
    got, want = convert(model, FAST.unquantized())(ids).logits, stock(ids).logits
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).median() < 0.03
