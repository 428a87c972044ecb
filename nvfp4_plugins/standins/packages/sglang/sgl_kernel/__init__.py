"""Stands in for SGLang's kernel library, which needs a GPU to import. Strict alignment calls none of it."""

import torch

from nvfp4_plugins.standins.hollow import hollow

# SGLang registers a fake implementation of this operator on import, so the operator must exist.
torch.library.define("sgl_kernel::moe_fused_gate", "(Tensor x) -> Tensor")


def is_arch_support_pdl() -> bool:
    """Returns False, as programmatic dependent launch (PDL) needs a GPU."""
    return False


__getattr__ = hollow(__name__, absent=["scalar_type"])  # SGLang has a fallback for that one
