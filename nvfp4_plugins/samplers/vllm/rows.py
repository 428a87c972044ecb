"""Runs a step with drafts as a decode step in which each row is a sequence of its own.

A request with a draft has several queries, so it would run in the prefill kernel, which does not split its keys and is
slow at long contexts. As single rows, drafts of any lengths also share the decode graphs with steps that have none.

A delta net's decode kernel takes one token of a sequence. So with delta nets a step with drafts replays a mixed graph,
and attention runs as single rows in every graph of up to `max_num_seqs` tokens.
"""

from collections.abc import Hashable
from typing import Any

import torch

from ...sequences import Sequences


def as_rows(config: Any, longest_query: int, tokens: int) -> bool:
    """Returns whether a step runs as single rows. The choice of a graph and of its attention must agree on that."""
    depth, most = config.speculative_config.num_speculative_tokens, config.scheduler_config.max_num_seqs
    return (longest_query <= 1 + depth or config.model_config.is_hybrid) and tokens <= most


class Rows:
    """Splits sequences into their rows, in tensors that stay in place for CUDA graphs."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._buffers: tuple[torch.Tensor, ...] = ()
        self._layout: tuple[Hashable, tuple[torch.Tensor, ...]] = None, ()

    def split(self, sequences: Sequences, tokens: int, query_starts: Hashable) -> Sequences:
        """Gives each row its sequence's pages and the keys up to its own. Padding rows get no query and no keys.

        `query_starts` is a copy of the sequences' own on the CPU. While it stays the same, fewer kernels are launched.
        """
        ends, table = sequences.query_starts[1:], sequences.keys
        if not self._buffers:
            with torch.inference_mode(False):
                shapes = (self._most + 1,), (self._most,), (self._most, table.shape[1])
                numbers = torch.arange(self._most + 1, dtype=table.dtype, device=table.device)
                self._buffers = numbers, *map(table.new_zeros, shapes)
        starts, counts, pages = self._buffers[1][: tokens + 1], self._buffers[2][:tokens], self._buffers[3][:tokens]
        if self._layout[0] != (tokens, query_starts):
            numbers = self._buffers[0][: tokens + 1]
            owners = torch.searchsorted(ends, numbers[1:]).clamp_(max=len(ends) - 1)
            live = torch.minimum(numbers, ends[-1], out=starts).diff()
            self._layout = (tokens, query_starts), (owners, live, (numbers[1:] - ends[owners]) * live)
        owners, live, offsets = self._layout[1]
        torch.addcmul(offsets, sequences.key_counts.index_select(0, owners), live, out=counts)
        torch.index_select(table, 0, owners, out=pages)
        return Sequences(starts, counts, pages, 1)


def share_decode_graphs(runner: Any) -> None:
    """Makes the runner capture decode graphs of one query a sequence, and replay them for each step of single rows."""
    runner.uniform_decode_query_len = runner.cudagraph_dispatcher.uniform_decode_query_len = 1

    def is_decode(
        max_num_scheduled_tokens: int, num_tokens: int, force_uniform_decode: bool | None = None, **rest: Any
    ) -> bool:
        if force_uniform_decode is not None:
            return force_uniform_decode
        if runner.model_config.is_hybrid:
            return max_num_scheduled_tokens == 1
        return as_rows(runner.vllm_config, max_num_scheduled_tokens, num_tokens)

    runner._is_uniform_decode = is_decode
