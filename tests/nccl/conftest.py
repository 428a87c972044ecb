"""Two ranks give the bits of one. Run each file by itself. The variables must be set before anything imports Triton."""

import os
from importlib.util import find_spec

import torch
from openrlhf_standins import OPENRLHF_ON_CPU

from nvfp4_plugins.standins.environment import SGLANG_ON_CPU

if not torch.cuda.is_available():
    os.environ |= SGLANG_ON_CPU if find_spec("sglang") else OPENRLHF_ON_CPU
