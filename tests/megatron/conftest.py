import os

import pytest


@pytest.fixture(autouse=True)
def forget_attention_backend():
    """Megatron keeps its choice in these variables, and refuses any later model that makes another."""
    yield
    for backend in ("FLASH", "FUSED", "UNFUSED"):
        os.environ.pop(f"NVTE_{backend}_ATTN", None)
