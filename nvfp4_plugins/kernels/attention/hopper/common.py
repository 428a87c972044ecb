"""Constants and aliases that the Hopper kernels share."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..settings import HOPPER_HEAD_SIZE

HEAD_SIZE = gl.constexpr(HOPPER_HEAD_SIZE)
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16))
"""The layout of a BF16 tile in shared memory."""

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7

# Short names for annotations.
Shared, Source, Pending = gl.shared_memory_descriptor, hopper.tma.tensor_descriptor, hopper.warpgroup_mma_accumulator
