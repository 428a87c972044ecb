"""The checksum's kernel gives the reference's value."""

import pytest
import torch
from helpers import DEVICE, GPU

from nvfp4_plugins.ops.checksum import checksum
from nvfp4_plugins.reference import checksum as reference


def on_the_cpu(data):
    return reference.checksum(torch.cat([data, data.new_zeros(-len(data) % 4)]).view(torch.int32)).item()


@pytest.mark.parametrize("size", [0, 1, 4, 4095, 4096, 4100, 65536, 65540, 200_001, *([1 << 28] if GPU else [])])
def test_every_length_and_alignment(size):
    data = torch.randint(256, (size + 16,), dtype=torch.uint8)
    held = data.to(DEVICE)
    for start in (0, 1, 4, 16):
        got = checksum(held[start : start + size])
        assert got.device == held.device and got.item() == on_the_cpu(data[start : start + size])
    assert size == 0 or on_the_cpu(data[:size]) != on_the_cpu(data[:size] ^ 128)
