"""Without a GPU the kernels run in the interpreter, which takes over the process: run this folder by itself."""

import interpreter
import torch

if not torch.cuda.is_available():
    interpreter.install()
