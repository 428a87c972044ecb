"""The operations that learner and sampler call. Each runs Triton kernels on a GPU and the reference on the CPU."""

from .. import versions

versions.TORCH.require()
versions.TRITON.require()
