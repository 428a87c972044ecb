"""The layout of a micro-batch's tokens over the ranks, and the all-to-all that gives attention whole sequences.

Context parallelism gives each rank two pieces of every sequence, and sequence parallelism splits that share again.
"""

import math
from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor

from ...errors import SettingError
from ...sequences import Sequences


class Rows(torch.autograd.Function):
    """Computes `x.repeat_interleave(copies, 0)[order]` for a permutation. The copies' gradients are added in FP32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int = 1) -> Tensor:
        ctx.inverse, ctx.copies = inverse, copies
        return x.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, ctx.inverse)
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


class _SharedHeads(torch.autograd.Function):
    """Sends BF16 heads to `copies` ranks each, which get them as FP32. Their gradients return and are added in FP32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: "Tokens", copies: int) -> Tensor:
        ctx.tokens, ctx.copies = tokens, copies
        return tokens.to_heads(x.repeat_interleave(copies, 1)).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.tokens.to_tokens(grad.contiguous()).unflatten(1, (-1, ctx.copies)).sum(2), None, None


def _edges(packed: Any) -> Tensor:
    return packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded


def _lay_out(length: int, packed: Any, context_ranks: int, device: torch.device) -> tuple[Tensor, ...]:
    """Returns the sequence boundaries, each token's sequence and position, and the tokens' order over the ranks."""
    edges = torch.tensor([0, length], device=device) if packed is None else _edges(packed).long()
    steps = torch.arange(length, device=device)
    owners = torch.bucketize(steps, edges[1:], right=True)
    positions = steps - edges[owners]
    if context_ranks > 1:
        if getattr(packed, "cp_partition_mode", "zigzag") != "zigzag":
            raise SettingError("strict alignment needs cp_partition_mode=zigzag: set it, or use alignment=experts")
        pieces = positions * 2 * context_ranks // edges.diff()[owners]
        steps = torch.minimum(pieces, 2 * context_ranks - 1 - pieces).argsort(stable=True)
    return edges, owners, positions, steps


def context_share(rows: Tensor, packed: Any, group: Any) -> Tensor:
    """Returns this context-parallel rank's share of right-padded rows [sequences, length], as one row if `packed`."""
    length = rows.shape[1] if packed is None else int(_edges(packed)[-1])
    _, owners, positions, steps = _lay_out(length, packed, group.size(), rows.device)
    if packed is not None:
        rows = rows[owners, positions.clamp(max=rows.shape[1] - 1)][None]
    return rows[:, steps.chunk(group.size())[group.rank()]]


class Tokens:
    """The token layout of hidden states [this rank's length, batch, width].

    Without `packed`, each column of the batch is one sequence. `group` lists the tensor-parallel ranks of each of the
    `context_ranks` in turn.
    """

    def __init__(self, hidden: Tensor, packed: Any, group: Any, context_ranks: int) -> None:
        self._group, self.ranks, self.rank = group, group.size(), group.rank()
        length, batch, device = len(hidden) * self.ranks, hidden.shape[1], hidden.device
        edges, _, positions, steps = _lay_out(length, packed, context_ranks, device)
        columns = torch.arange(batch, device=device) * length
        starts = torch.cat([(columns[:, None] + edges[:-1]).flatten(), columns[-1:] + length]).int()
        longest = length if packed is None else int(packed.max_seqlen_q)
        self.sequences = Sequences(starts, starts.diff(), starts[:-1], longest)
        self.positions = positions[steps].chunk(self.ranks)[self.rank].repeat_interleave(batch)
        """The position of each of this rank's tokens in its sequence, flattened."""
        # For each token in the ranks' order, its row in `sequences`, and the inverse of that.
        rows = (steps[:, None] + columns).flatten()
        self._order = (rows, rows.argsort()) if context_ranks > 1 or batch > 1 else None

    def to_heads(self, x: Tensor) -> Tensor:
        """Runs an all-to-all from [this rank's tokens, heads, ...] to [all tokens, this rank's heads, ...].

        Heads that the ranks cannot share evenly are repeated first, as grouped-query attention needs for keys and
        values. The result is then FP32, so that the gradient is rounded to BF16 once, as on a single rank.
        """
        if (copies := self.ranks // math.gcd(self.ranks, x.shape[1])) > 1:
            return _SharedHeads.apply(x, self, copies)
        if self.ranks > 1:
            x = all_to_all(self._group, x.unflatten(1, (self.ranks, -1)).transpose(0, 1).contiguous()).flatten(0, 1)
        return Rows.apply(x, *reversed(self._order)) if self._order else x

    def own_heads(self, weight: Tensor) -> Tensor:
        """Returns this rank's rows of a weight whose rows are ordered by head."""
        return weight.chunk(self.ranks)[self.rank]

    def to_tokens(self, x: Tensor) -> Tensor:
        """Reverses `to_heads`, from [all tokens, this rank's heads, ...] to [this rank's tokens, heads, ...]."""
        x = Rows.apply(x, *self._order) if self._order else x
        if self.ranks == 1:
            return x
        return all_to_all(self._group, x.unflatten(0, (self.ranks, -1))).transpose(0, 1).flatten(1, 2)
