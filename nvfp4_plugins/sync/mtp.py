"""The multi-token prediction (MTP) layer in a weight update. An update has all of its tensors, or none."""

import copy
from typing import Any

import torch
from torch import Tensor

from .. import log
from ..decoder import blocks
from ..decoder.mtp import Mtp
from ..models.unused import FREQUENCIES, Unused
from .checkpoint import read_checkpoint
from .manifest import Dense, Experts, Manifest
from .wire import Piece
from .writer import Incomplete, Writer

_COPIES = ("embed_tokens.weight", "shared_head.head.weight", FREQUENCIES)
"""Some checkpoints repeat these tensors of the policy in the MTP layer."""


class _NothingUnused(Unused):
    def __init__(self) -> None:
        self.draft_layers = range(0)

    def is_outside(self, name: str) -> bool:
        return False


def mtp_manifest(block: Mtp, policy: Manifest) -> Manifest:
    """Lists the layer's tensors by their checkpoint names. Its experts are quantized with the policy's spec."""
    manifest = copy.copy(policy)
    manifest.dense, manifest.aliases, manifest.tied, manifest.optional = {}, {}, {}, set()
    manifest.unused = _NothingUnused()
    for path, part in block.walk():
        if isinstance(part, blocks.Experts):
            experts = Experts(block.stored_name(path), part.count, part.width, part.inner, policy.spec)
            manifest.layers = {block.stored_index: experts}
            continue
        for name, shape in part.tensors().items():
            dtype = torch.float32 if isinstance(part, blocks.Router) and name == part.bias else torch.bfloat16
            stored = block.stored_name(f"{path}.{name}")
            manifest.dense[stored] = Dense(stored, shape, dtype)
    return manifest


class MtpWriter(Writer):
    """Writes the layer. The policy's `Writer` passes on the tensors that it does not use."""

    def __init__(self, block: Mtp, *arguments: Any) -> None:
        """The `arguments` are those of `Writer`."""
        super().__init__(*arguments)
        self._prefixes = tuple(f"{name}." for name in block.stored)
        self._whole, self._loads = False, 0

    def read(self, name: str, tensor: Tensor) -> None:
        """Loads a tensor with a checkpoint's name, if it belongs to this layer."""
        if name.startswith(self._prefixes) and not name.endswith(_COPIES):
            self._whole = False
            read_checkpoint(self, name, tensor)

    def write_piece(self, piece: Piece, tensor: Tensor) -> Tensor:
        self._whole = False
        return super().write_piece(piece, tensor)

    def check(self, own_experts_only: bool = False) -> None:
        """Passes if the layer is unchanged since it last passed. After a partial update, only a whole one mends it."""
        if self._whole:
            return
        try:
            super().check(own_experts_only)
        except Incomplete as error:
            raise Incomplete(f"in the MTP layer, {error}") from None
        self._whole, self._loads = True, self._loads + 1
        if self._loads == 2:
            log.say("the MTP layer now drafts with the weights that the weight updates bring")
