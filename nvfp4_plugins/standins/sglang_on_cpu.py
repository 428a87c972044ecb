"""Lets SGLang's CPU engine run under a CUDA build of torch without a GPU."""

import torch

from . import unpinned  # noqa: F401

torch.cuda.synchronize = lambda device=None: None
