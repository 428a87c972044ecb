"""The operations with autograd. Each runs the kernels on a GPU and the reference elsewhere."""
