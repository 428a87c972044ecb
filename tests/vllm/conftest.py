"""The variables must be set before anything imports Triton."""

import os

import torch

from nvfp4_plugins.standins.environment import VLLM_ON_CPU

os.environ |= {} if torch.cuda.is_available() else VLLM_ON_CPU
