"""What the tests of `quantizer` alignment share, on the CPU and on a Blackwell GPU."""

import pytest
import torch
from helpers import DEVICE

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.ranks import ALONE
from nvfp4_plugins.samplers.method import ExpertsMethod

MILES = ExecutionSpec.preset("miles", alignment="quantizer")
both_roundings = pytest.mark.parametrize("spec", [MILES, MILES.replace(four_over_six=False)], ids=["4over6", "plain"])


def sampler_layer(experts, hidden, inner, spec=MILES, ranks=ALONE, index=0):
    """The method that vLLM and SGLang share, and a module for it."""
    method, layer = ExpertsMethod(index, spec, ranks), torch.nn.Module()
    with DEVICE:
        method.create_store(layer, experts, hidden, inner)
    return method, layer


def load_checkpoint(layer, gate_up, down):
    for expert in range(len(down)):
        layer.nvfp4_store.load(expert, "gate_up_proj", gate_up[expert])
        layer.nvfp4_store.load(expert, "down_proj", down[expert])
