"""The strict model as an SGLang model, under data-parallel attention."""

from typing import Any

import torch
from sglang.srt.distributed import get_tp_group
from sglang.srt.layers.dp_attention import get_attention_tp_group
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from torch import Tensor

from ...decoder.blocks import Moe
from ...ranks import Ranks
from ..exchange import Exchange
from .strict_model import StrictForCausalLM


class DataParallelForCausalLM(StrictForCausalLM):
    """Splits the heads and linears over one attention group, and the experts over all of the server's ranks."""

    def __init__(self, config: Any, quant_config: Any) -> None:
        peers = Ranks(get_attention_tp_group())
        super().__init__(config, quant_config, peers, Exchange(Ranks(get_tp_group()), peers))

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any) -> Any:
        """As the base class's. A rank without requests only runs its experts for the others' tokens."""
        if not forward_batch.forward_mode.is_idle():
            return super().forward(input_ids, positions, forward_batch)
        for layer in self.description.body.layers:
            if isinstance(moe := layer.mlp, Moe):
                nowhere = input_ids.new_full((1, moe.router.top_k), -1)
                token = input_ids.new_zeros(1, moe.experts.width, dtype=torch.bfloat16)
                self._held.modules[moe.experts](token, nowhere, torch.zeros_like(nowhere, dtype=torch.bfloat16))
        logits = input_ids.new_zeros(len(input_ids), self.description.head.outputs, dtype=torch.float32)
        return LogitsProcessorOutput(next_token_logits=logits)
