"""A plugin for engines that share a GPU with other tests or benchmarks. ci/settings.sh puts it on PYTHONPATH.

vLLM and SGLang compare the GPU's free memory before and after they load, profile or sleep, and fail whenever another
process frees or allocates in between. So each engine is told what would be free if it were alone.
"""

import torch


def _free_if_alone(device=None):
    total = torch.cuda.get_device_properties(device).total_memory
    return total - torch.cuda.memory_reserved(device), total


def register():
    torch.cuda.mem_get_info = _free_if_alone
