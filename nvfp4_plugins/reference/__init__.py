"""Plain PyTorch that defines every result. It runs wherever there are no kernels."""
