"""SGLang replaces `triton.next_power_of_2` with a function that kernels cannot call, so we have our own."""

import triton


@triton.constexpr_function
def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
