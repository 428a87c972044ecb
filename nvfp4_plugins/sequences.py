"""Where the sequences of a flat batch of tokens lie, and where their keys are."""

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

    @property
    def paged(self) -> bool:
        return self.keys.dim() == 2
