"""For the stock arms of `verl_step.py`, through `model.external_lib`.

verl then scores in one call. Without the `flash_attn` package, which its users have, it would score row by row.
"""

import torch
from verl.workers.engine.fsdp import transformer_impl


def _logprobs(logits, labels, inplace_backward=True):
    with torch.autocast(logits.device.type, enabled=False):
        return -torch.nn.functional.cross_entropy(logits, labels, reduction="none").float()


transformer_impl.logprobs_from_logits = _logprobs
