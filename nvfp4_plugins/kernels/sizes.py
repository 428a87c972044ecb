"""Our own forms of two of Triton's helpers."""

import triton


@triton.constexpr_function
def next_power_of_2(n: int) -> int:
    """SGLang replaces Triton's with a function that kernels cannot call."""
    return 1 << (n - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    """For launches that run often outside a graph: `triton.cdiv` takes microseconds."""
    return -(-a // b)
