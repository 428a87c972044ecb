"""Stands in for vLLM's library of MoE operators. Python prefers the real one where a pack holds it."""

import torch

from nvfp4_plugins.standins.routing import topk_softmax

torch.ops._moe_C.topk_softmax = topk_softmax
