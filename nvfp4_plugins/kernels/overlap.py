"""Lets a kernel start while the previous one in the stream still runs (programmatic dependent launch, sm_90).

That hides the launch latency and gives the kernel time to prefetch weights. A kernel that takes `launch.overlap`'s
settings must call `wait_for_inputs` in every program, before it reads or writes any memory and before it returns.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Waits until all earlier kernels have finished, and then allows the next one to start.

    Allowing that before the wait is slower, because waiting kernels pile up and crowd later ones onto a few SMs.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


# Thread t prefetches the t-th 8 KiB. Its address and size are rounded down to multiples of 16 bytes.
_PREFETCH = tl.constexpr("""{
.reg .pred more; .reg .b32 skip, size; .reg .b64 first, offset;
mov.u32 skip, %tid.x; shl.b32 skip, skip, 13;
sub.s32 size, $2, skip; min.s32 size, size, 8192; and.b32 size, size, -16; setp.gt.s32 more, size, 0;
cvt.u64.u32 offset, skip; add.u64 first, $1, offset; and.b64 first, first, -16;
@more cp.async.bulk.prefetch.L2.global [first], size;
mov.u32 $0, 0;
}""")


@triton.jit
def prefetch(first: tl.tensor, size: tl.tensor) -> None:
    """Starts to load `size` bytes into L2, at most 8 KiB per thread. It may be called before `wait_for_inputs`."""
    arguments = [first.to(tl.int64), size.to(tl.int32)]
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", arguments, tl.int32, is_pure=False, pack=1)
