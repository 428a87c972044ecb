"""What SGLang's CPU engine needs under a CUDA build of torch."""

import torch

from . import unpinned  # noqa: F401

torch.cuda.synchronize = lambda device=None: None
