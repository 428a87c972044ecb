"""Plain PyTorch definitions of every operation. They run on the CPU, and the kernels are tested against them.

The wrappers in `ops` document the arguments.
"""
