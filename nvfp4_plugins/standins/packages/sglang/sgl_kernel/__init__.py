"""Stands in for SGLang's kernel library, which cannot be imported without a GPU. Strict calls none of it."""

import torch

from nvfp4_plugins.standins.hollow import hollow

# On a GPU, SGLang registers a fake of this operator while it is imported.
torch.library.define("sgl_kernel::moe_fused_gate", "(Tensor x) -> Tensor")


def is_arch_support_pdl() -> bool:
    return False


__getattr__ = hollow(__name__, absent=["scalar_type"])  # SGLang has a fallback for that one
