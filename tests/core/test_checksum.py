"""The checksum notices the damage that a transport or a kernel can do."""

import random

import pytest
import torch
from compiler import compile_only

from nvfp4_plugins.kernels import checksum as kernel
from nvfp4_plugins.ops.checksum import checksum


def test_any_flipped_bit_and_swapped_words():
    data = torch.randint(256, (40001,), dtype=torch.uint8)
    want, chance = checksum(data), random.Random(0)
    assert checksum(torch.cat([data[:3], data])[3:]) == want
    for _ in range(300):
        flipped, swapped, (i, j) = data.clone(), data.clone(), chance.sample(range(5000), 2)
        flipped[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        swapped[:40000].view(-1, 8)[[i, j]] = data[:40000].view(-1, 8)[[j, i]]
        assert checksum(flipped) != want != checksum(swapped)


@pytest.mark.parametrize("fill", [torch.randn, torch.zeros, torch.ones])
def test_the_same_bit_flipped_at_regular_steps(fill):
    """Sums lose the top bits of an even number of words."""
    data = fill(64, 512).bfloat16().view(-1).view(torch.uint8)
    values = [checksum(data).item()]
    for step in (8, 16, 4096, 8192):
        for bit in range(64):
            flipped = data.clone()
            flipped[bit // 8 :: step] ^= 1 << bit % 8
            values.append(checksum(flipped).item())
    assert len(set(values)) == len(values)


def test_moved_rows_and_changes_that_cancel_in_every_row_and_column():
    words = torch.randint(1 << 20, (8, 1024), dtype=torch.int32)
    cancelling = words.clone()
    cancelling[:2, :4] += torch.tensor([[1, 0, -1, 0], [-1, 0, 1, 0]], dtype=torch.int32)
    changed = words, cancelling, words.flip(0), words.roll(1, 0), words.roll(2, 1), words.T
    assert len({checksum(tensor).item() for tensor in changed}) == len(changed)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernel_compiles_once_for_all_lengths_and_has_wide_loads(monkeypatch, capability):
    compiled = compile_only(monkeypatch, capability)
    for count in (1, 16, 1001, 1 << 20, 1 << 33):
        kernel.checksum(torch.empty(count, dtype=torch.int32, device="meta"))
    assert len({variant.hash for variant in compiled}) == 1 and "ld.global.v4" in compiled[0].asm["ptx"]


def test_a_checksum_leaves_the_storage_for_fsdp_to_free():
    checksum(weight := torch.randn(64, 64))
    weight.untyped_storage().resize_(0)
    assert weight.untyped_storage().nbytes() == 0
