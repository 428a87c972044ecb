"""The model that an engine drives under strict alignment, on one rank or on several."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import record
from ..decoder import forward, obstacles
from ..decoder.blocks import DeltaNet
from ..decoder.families import describe
from ..errors import SettingError
from ..models.layout import skeleton, transformers_config
from ..operands import DeltaWeights
from ..ranks import Ranks, check_heads
from ..spec import ExecutionSpec
from ..sync.manifest import Manifest
from .exchange import Exchange
from .fused import FusedDecoder, PagedAttention, Recurrence, project
from .parameters import Parameters


class StrictModel(nn.Module):
    """The base of both engines' strict models. Raises `SettingError` if the config or the ranks rule strict out.

    `ranks` share the heads and the linears. They also share the experts, unless an `exchange` spreads those wider.
    """

    def __init__(self, config: Any, spec: ExecutionSpec, ranks: Ranks, exchange: Exchange | None = None) -> None:
        super().__init__()
        check_heads(config, ranks.size)
        twin = skeleton(transformers_config(record.as_trained(config)))
        self.config, self.description, self._ranks = config, describe(twin.config), ranks
        # The manifest is built from the transformers model, so that must have exactly the described tensors.
        if differences := obstacles.in_model(self.description, twin):
            raise SettingError(f"alignment=strict cannot be met, as {differences[0]}: use alignment=experts")
        self.manifest = Manifest(twin, spec)
        self._held = Parameters(self.description, spec, ranks, bool(self.manifest.tied), exchange)
        self.model = self._held.root
        # This is a buffer so that engines restore it after sleep, and int32 so that no loader fills or casts it.
        frequencies = torch.tensor(self.description.body.rope.frequencies, dtype=torch.float32)
        self.register_buffer("frequency_bits", frequencies.view(torch.int32), persistent=False)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """Returns the BF16 embeddings [tokens, width] of ids [tokens], before any embedding scale."""
        return nn.functional.embedding(input_ids, self._held.modules[self.description.body.embedding].weight)

    def decode(
        self,
        embeddings: Tensor,
        positions: Tensor,
        attention: PagedAttention,
        slots: Tensor | None = None,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        """Maps a flat batch's embeddings [tokens, width] and positions [tokens] to its last hidden states.

        `slots` are the tokens' places in the cache, or -1 for padding.
        """
        body = self.description.body
        decoder = FusedDecoder(
            self._held, self._ranks, self.waves(positions), attention, slots, recurrence or self.recur
        )
        return decoder(body, forward.scaled(embeddings.bfloat16().contiguous(), body.embedding.scale))

    def waves(self, positions: Tensor) -> forward.Waves:
        """Returns RoPE's cosines and sines for positions [tokens]."""
        frequencies = self.get_buffer("frequency_bits").view(torch.float32)
        return forward.waves(positions, frequencies, self.description.body.rope.scale)

    def recur(self, block: DeltaNet, x: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights) -> Tensor:
        """Runs a delta net on the engine's cache. An engine overrides this, or passes `recurrence` to `decode`."""
        raise SettingError("this engine has no cache for a strict delta net: use alignment=experts")

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Maps hidden states [tokens, width] to logits [tokens, vocabulary], which are whole on every rank."""
        (logits,) = project(self._held, self._ranks, self.description.head, hidden_states)
        return forward.divided(logits, self.description.logits_divisor)

    def load_dense(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Takes tensors that were checked against the manifest. Returns the names of the parameters that it wrote."""
        written = set()
        for name, tensor in tensors:
            if name not in self.manifest.optional:
                self._held.load(source := self.manifest.dense[name].source, tensor)
                written.add(f"model.{source}")
        return written
