"""Two changes to stock verl for `verl_step.py`, through `model.external_lib`.

It sends BF16 instead of its FP32 masters after every odd step. And it scores in one call: without FlashAttention,
which its users have, it would score token by token.
"""

import itertools

import torch
from verl.workers.engine.fsdp import FSDPEngine, transformer_impl

_export, _steps = FSDPEngine.get_per_tensor_param, itertools.count()


def _alternating(engine, *arguments, **keywords):
    if next(_steps) % 2 == 0:
        return _export(engine, *arguments, **keywords)
    # Cast whole layers, before verl gathers them and splits them by expert.
    state_dict = engine.module.state_dict
    engine.module.state_dict = lambda: {name: tensor.bfloat16() for name, tensor in state_dict().items()}
    try:
        return _export(engine, *arguments, **keywords)
    finally:
        del engine.module.state_dict


def _logprobs(logits, labels, inplace_backward=True):
    with torch.autocast(logits.device.type, enabled=False):
        return -torch.nn.functional.cross_entropy(logits, labels, reduction="none").float()


FSDPEngine.get_per_tensor_param = _alternating
transformer_impl.logprobs_from_logits = _logprobs
