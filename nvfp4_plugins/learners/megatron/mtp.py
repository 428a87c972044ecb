"""Trains Megatron's multi-token prediction (MTP) layers on the strict decoder's last hidden states.

They are no part of the policy, so they keep Megatron's own kernels, and the trainer's loss.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn

from ...errors import SettingError


def prepare(model: Any) -> None:
    """Readies a `GPTModel` that holds MTP layers. Raises `SettingError` unless it is the last stage."""
    if not model.post_process:
        raise SettingError("strict alignment needs the MTP layers in the last pipeline stage: change the layout")
    # Fused, the MTP loss would mark the head's gradient as accumulated, and DDP would drop the policy's part of it.
    model.output_layer.gradient_accumulation_fusion = False


def attach_loss(model: Any, hidden: Tensor, **inputs: Any) -> Tensor:
    """Returns `hidden` unchanged, with the MTP loss attached to its backward pass.

    `inputs` are the ids, positions, labels, masks and packing that `GPTModel.forward` was given.
    """
    ids = {name: inputs[name] for name in ("input_ids", "position_ids", "packed_seq_params")}
    rope = model._preprocess(decoder_input=hidden, **ids)[1:4]
    head, calls = model.output_layer, itertools.count()

    def only_for_mtp(x: Tensor, **options: Any) -> tuple[Tensor, None]:
        """The head's last call would give the policy's logits, which strict scoring computes itself."""
        return type(head).forward(head, x, **options) if next(calls) < model.config.mtp_num_layers else (x, None)

    inputs |= dict(zip(("rotary_pos_emb", "rotary_pos_cos", "rotary_pos_sin"), rope))
    idle, head.forward = head.forward, only_for_mtp
    try:
        return model._postprocess(hidden, mtp_in_postprocess=True, **inputs).transpose(0, 1).contiguous()
    finally:
        head.forward = idle


def first_moe(chunks: Iterable[nn.Module]) -> Any:
    """Returns the first MTP layer's `MoELayer`, or None if this rank does not hold it."""
    layers = (module for chunk in chunks for module in chunk.modules() if isinstance(module, MoELayer))
    return next((layer for layer in layers if layer.is_mtp_layer), None)
