import pytest
import torch
from helpers import DEVICE, GPU, randn, same_bits
from paged import dirty_cache

from nvfp4_plugins.kernels import strict as kernels
from nvfp4_plugins.operands import Rotation
from nvfp4_plugins.reference import strict as reference

each_size = pytest.mark.parametrize("size", [128, 80])
TOKENS = 4096 if GPU else 5


@each_size
@pytest.mark.parametrize(("rotate", "to_codes"), [(True, False), (True, True), (False, True)])
def test_the_learners_rounding_is_the_references(size, rotate, to_codes):
    x = randn(TOKENS, 7, size, spread=2.0)
    x[0, 0], x[0, 1], x[0, 2] = 0, x[0, 1] * 1e-33, x[0, 2] * 1e25
    assert same_bits(kernels.as_cached(x, rotate, to_codes), reference.as_cached(x.cpu(), rotate, to_codes))
    x[0, 0, 3] = torch.nan
    assert kernels.as_cached(x, rotate, to_codes)[0, 0, 3].isnan()


@each_size
def test_the_samplers_cache_is_the_references(size):
    q, k, v = (randn(TOKENS, heads, size, spread=1.0) for heads in (9, 3, 3))
    slots, rotation = torch.randperm(70 * 64, device=DEVICE)[:TOKENS], Rotation(randn(TOKENS, 20), randn(TOKENS, 20))
    slots[1] = -1
    got, want = (dirty_cache(70, 3, size, "int8", DEVICE, heads_first=size == 128) for _ in range(2))
    queries = kernels.rotate_into_cache(q, k, v, got, slots, rotation)
    assert same_bits(queries, reference.rotate_into_cache(q, k, v, want, slots, rotation))
    assert all(map(same_bits, got, want)) and got.key_scales.isfinite().sum() == 3 * (TOKENS - 1)
