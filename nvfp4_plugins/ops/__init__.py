"""The operations with autograd. Each runs the kernels on a GPU and the reference elsewhere."""

from .. import versions

versions.TORCH.require()
versions.TRITON.require()
