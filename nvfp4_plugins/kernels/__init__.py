"""Triton kernels for sm_80 and later. Each has a twin in `reference`.

No kernel synchronises with the host or keeps a tensor between calls, so all are safe in CUDA graphs
and across a sampler's sleep. Launch settings come from `launch`, and never change a result's bits.
"""
