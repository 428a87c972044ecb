"""Replacements for two of Triton's integer helpers."""

import triton


@triton.constexpr_function
def next_power_of_2(n: int) -> int:
    """Rounds n up to a power of two. SGLang replaces Triton's own helper with one that kernels cannot call."""
    return 1 << (n - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    """Divides and rounds up. `triton.cdiv` takes microseconds, too long for frequent launches outside a CUDA graph."""
    return -(-a // b)
