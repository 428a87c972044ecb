"""The wire format: a stream of named tensors, which `docs/weight-sync.md` describes."""

import json
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMAT_VERSION = 2
HEADER = "nvfp4.header"
CHECKSUMS = "nvfp4.checksums"


class Piece(NamedTuple):
    """One part of a layer's weight, for the experts from `first` up to `end`."""

    layer: int
    projection: str
    part: str
    first: int
    end: int

    @property
    def name(self) -> str:
        return f"nvfp4.layers.{self.layer}.{self.projection}.{self.part}.{self.first}-{self.end}"

    @classmethod
    def parse(cls, name: str) -> "Piece | None":
        """Parses a name on the wire. Returns None if it does not name a piece."""
        match = re.fullmatch(r"nvfp4\.layers\.(\d+)\.(\w+)\.(\w+)\.(\d+)-(\d+)", name)
        return cls(int(match[1]), match[2], match[3], int(match[4]), int(match[5])) if match else None


def encode(message: dict[str, Any], device: torch.device) -> Tensor:
    """Encodes a message as JSON in a uint8 tensor.

    Spaces pad it to a multiple of 16 bytes, as some transports pack tensors back to back and view them in place.
    """
    text = json.dumps(message).encode()
    return torch.frombuffer(bytearray(text + b" " * (-len(text) % 16)), dtype=torch.uint8).to(device)


def decode(tensor: Tensor) -> dict[str, Any]:
    """Decodes a message from `encode`."""
    return json.loads(tensor.cpu().numpy().tobytes())
