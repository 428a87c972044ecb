"""Stands in for the warm-up of kernel libraries that are not carried."""


def kernel_warmup(worker):
    pass
