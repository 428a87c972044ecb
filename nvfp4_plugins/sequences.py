"""Describes where each sequence lies in a flat batch of tokens, and where its keys are stored."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

Derived = TypeVar("Derived")
KEY_TILE = 64
"""Attention reads this many keys at a time, so a paged cache's block size is a multiple of it."""


class Sequences:
    """The sequence boundaries of one forward pass, for flat or paged attention.

    A sequence's queries are its last tokens. If it has more queries than keys, the first are padding and get zeros.
    This is not a dataclass because FSDP would copy it, field by field, on the way into every layer.
    """

    def __init__(self, query_starts: Tensor, key_counts: Tensor, keys: Tensor, longest_query: int) -> None:
        self.query_starts = query_starts
        """int32 [sequences + 1]: the row at which each sequence's queries start, followed by the last one's end."""
        self.key_counts = key_counts
        """int32 [sequences]: the number of keys in each sequence, including cached ones."""
        self.keys = keys
        """int32 [sequences]: each one's first row in keys of [tokens, heads, size];
        or [sequences, pages]: its pages in a cache of [pages, page size, heads, size]."""
        self.longest_query = longest_query
        self._derived: dict[Hashable, Any] = {}

    @property
    def paged(self) -> bool:
        return self.keys.dim() == 2

    def once(self, name: Hashable, compute: Callable[[], Derived]) -> Derived:
        """Caches `compute()` under `name` for all layers, which is why a `Sequences` serves only one forward pass.

        CUDA graph capture has its own entry: an engine may warm up with the batch that it then captures, and the graph
        must contain the computation too.
        """
        key = name, self.keys.is_cuda and torch.cuda.is_current_stream_capturing()
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    def tile_ends(self, size: int, times: int = 1, together: int = 1) -> Tensor:
        """Returns int32 [sequences]: the cumulative number of tiles of `size` queries.

        Each sequence's count is multiplied by `times` and divided by `together`, rounding up. A paged sequence with a
        single query has no tiles, because the decode kernel handles it.
        """

        def count() -> Tensor:
            queries = self.query_starts.diff()
            tiles = ((queries + (size - 1)) // size * times + (together - 1)) // together
            return (tiles * (queries > self.paged)).cumsum(0, dtype=torch.int32)

        return self.once((size, times, together), count)
