"""The strict model's multi-token prediction (MTP) layer, which drafts with the policy's embedding and head."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import record
from ..decoder.forward import Stream
from ..decoder.mtp import describe_mtp
from ..ranks import Ranks
from ..sync.mtp import MtpWriter, mtp_manifest
from ..sync.writer import Tensors
from .fused import FusedDecoder, PagedAttention
from .parameters import Parameters
from .strict import StrictModel


class MtpModel(nn.Module):
    """The base of an engine's draft model. Its `writer` loads the weights.

    Its experts are quantized as the policy's are. No learner has to match its bits, as a draft is only a guess.
    """

    def __init__(self, policy: StrictModel, ranks: Ranks) -> None:
        super().__init__()
        self.block, self._ranks = describe_mtp(record.as_trained(policy.config)), ranks
        self._held = Parameters(self.block, policy.manifest.spec, ranks, tied=False)
        self.model = self._held.root
        # Only methods are kept, so that the policy does not become a submodule.
        self.embed_input_ids, self.compute_logits = policy.embed_input_ids, policy.compute_logits
        self._waves, self._recur = policy.waves, policy.recur

        parameters, manifest = dict(self.model.named_parameters()), mtp_manifest(self.block, policy.manifest)
        self._names = {self.block.stored_name(name): name for name in parameters}
        store: Any = self.model.get_submodule("layer.mlp.experts").nvfp4_store
        store.layer, device = self.block.stored_index, parameters["norm.weight"].device
        self.writer = MtpWriter(self.block, manifest, [store], self._load, set(manifest.dense), device)

        # A sync may lack this layer. So the policy holds it as buffers, which engines restore after the deepest sleep.
        for number, parameter in enumerate(parameters.values()):
            policy.register_buffer(f"mtp_{number}", parameter.data, persistent=False)

    def predict(
        self, input_ids: Tensor, positions: Tensor, hidden: Tensor, attention: PagedAttention, slots: Tensor | None
    ) -> Tensor:
        """Maps last hidden states [tokens, width] and the ids of the tokens that follow to the next hidden states."""
        block = self.block
        decoder = FusedDecoder(self._held, self._ranks, self._waves(positions), attention, slots, self._recur)
        embeddings = decoder.norm(block.embedding_norm, self.embed_input_ids(input_ids))
        x = decoder.linear(block.projection, torch.cat([embeddings, decoder.norm(block.hidden_norm, hidden)], 1))
        return decoder.add_and_norm(block.norm, decoder.layer(block.layer, Stream(x)))[1]

    def _load(self, tensors: Tensors) -> set[str]:
        for name, tensor in tensors:
            self._held.load(self._names[name], tensor)
        return {name for name, _ in tensors}
