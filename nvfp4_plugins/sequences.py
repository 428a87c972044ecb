"""Where the sequences of a flat batch of tokens lie, and where their keys are."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

Derived = TypeVar("Derived")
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
        self._derived: dict[Hashable, Any] = {}

    @property
    def paged(self) -> bool:
        return self.keys.dim() == 2

    def once(self, name: Hashable, compute: Callable[[], Derived]) -> Derived:
        """Computes something on the device once for all layers. So a `Sequences` serves one forward pass only.

        An engine may warm up with the batch that it then captures, and the CUDA graph must hold the computation too.
        """
        key = name, self.keys.is_cuda and torch.cuda.is_current_stream_capturing()
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    def tile_ends(self, size: int, times: int = 1, together: int = 1) -> Tensor:
        """int32 [sequences]: the running count of tiles of `size` queries. A paged sequence of one query has none.

        Each tile may count several `times`, and then several may count `together`.
        """

        def count() -> Tensor:
            queries = self.query_starts.diff()
            tiles = ((queries + (size - 1)) // size * times + (together - 1)) // together
            return (tiles * (queries > self.paged)).cumsum(0, dtype=torch.int32)

        return self.once((size, times, together), count)
