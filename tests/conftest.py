import pytest
import torch


@pytest.fixture(autouse=True)
def reset_torch():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)  # a vLLM that failed to load leaves it at BF16
