"""Where the sequences of a flat batch of tokens lie, and where their keys are."""

import torch
from torch import Tensor

KEY_TILE = 64
"""Attention reads this many keys at a time, so a paged cache's block size is a multiple of it."""


class Sequences:
    """A sequence's queries are its last tokens. Queries beyond the number of its keys are padding, and get zeros.

    Not a dataclass: FSDP copies those, field by field, on the way into every layer.
    """

    def __init__(self, query_starts: Tensor, key_counts: Tensor, keys: Tensor, longest_query: int) -> None:
        self.query_starts = query_starts
        """int32 [sequences + 1]"""
        self.key_counts = key_counts
        """int32 [sequences]"""
        self.keys = keys
        """int32 [sequences]: each one's first row in keys of [tokens, heads, size];
        or [sequences, pages]: its pages in a cache of [pages, page size, heads, size]."""
        self.longest_query = longest_query
        self._tile_ends: dict[tuple[int, int], Tensor] = {}

    @property
    def paged(self) -> bool:
        return self.keys.dim() == 2

    def tile_ends(self, size: int, fewest: int) -> Tensor:
        """int32 [sequences]: the running count of tiles of `size` queries, in sequences of at least `fewest` queries.

        It is computed on the device, once for all layers. So a `Sequences` serves one forward pass only.
        """
        if (size, fewest) not in self._tile_ends:
            queries = self.query_starts.diff()
            tiles = (queries + (size - 1)) // size * (queries >= fewest)
            self._tile_ends[size, fewest] = tiles.cumsum(0, dtype=torch.int32)
        return self._tile_ends[size, fewest]
