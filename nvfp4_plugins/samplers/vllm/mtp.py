"""Runs our multi-token prediction (MTP) layer under vLLM's own proposer.

vLLM's MTP models would bring their own attention and cache layouts, and could not share our embedding and head.
"""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.spec_decode.eagle import EagleProposer

from ... import log
from ...errors import SettingError, SyncError
from ...ranks import Ranks
from ..mtp import MtpModel
from .strict_model import attention_layer
from .sync import updates_of


class DraftModel(MtpModel):
    """The MTP layer as a vLLM draft model."""

    def __init__(self, policy: Any, vllm_config: Any) -> None:
        super().__init__(policy, ranks := Ranks(get_tp_group()))
        self.attention = attention_layer(self.block.layer.attention, ranks.size, vllm_config)

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Picks this layer's tensors out of a checkpoint's."""
        for name, tensor in tensors:
            self.writer.read(name, tensor)

    def forward(self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor, inputs_embeds: None) -> Tensor:
        """Maps a flat batch's hidden states and next ids to hidden states, for the head and for the next draft step."""
        batch = (get_forward_context().attn_metadata or {}).get(self.attention.layer_name)
        positions = positions[0] if positions.dim() == 2 else positions  # for text, multimodal RoPE's axes are equal
        return self.predict(input_ids, positions, hidden_states, self._attend, batch.slots if batch else None)

    def _attend(self, block: Any, q: Tensor, k: Tensor, v: Tensor, rotation: Any) -> Tensor:
        self.attention.impl.rotation = rotation
        return self.attention(q, k, v)


class MtpProposer(EagleProposer):
    """vLLM's proposer for the method `mtp`, with our draft model."""

    def load_model(self, target_model: Any) -> None:
        """Builds the draft model and reads its weights. Raises `SettingError` if the checkpoint lacks any."""
        with self.device, set_default_torch_dtype(self.dtype):
            self.model = DraftModel(target_model, self.vllm_config)
        self._draft_attn_layer_names = {self.model.attention.layer_name}
        loading = copy.copy(self.speculative_config.draft_load_config or self.vllm_config.load_config)
        if loading.load_format == "dummy":  # a trainer sends the policy later, but may have no MTP layer to send
            loading.load_format = "auto"
        path = self.draft_model_config.model
        try:
            get_model_loader(loading).load_weights(self.model, self.draft_model_config)
            self.model.writer.check()
        except SyncError as error:
            raise SettingError(
                f"cannot draft with {path}: {error}. Name a checkpoint with that layer in speculative_config.model"
            ) from None
        updates_of(target_model).receiver.attach_mtp(self.model.writer)
        log.say(f"the MTP layer drafts with its weights from {path}, until a weight update brings others")

    def model_returns_tuple(self) -> bool:
        return False
