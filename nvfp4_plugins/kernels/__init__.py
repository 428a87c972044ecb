"""Triton kernels for sm_80 and later. Each operation has a plain PyTorch twin in `reference`, which defines it.

No kernel synchronizes with the CPU or keeps a tensor between calls, so all are safe in CUDA graphs and across a
sampler's sleep. Launch settings come from `launch`, and never change a result's bits.

Inside kernels, upper-case names are pointers or compile-time constants. BM, BN and BK are tile sizes, a name like
KEY_STEP is a stride in elements, and `live` masks the elements that are in bounds.
"""
