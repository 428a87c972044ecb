"""The expert layer of a sampler whose ranks attend to different tokens, or divide a large batch among them.

A token travels to its experts' ranks as FC1 reads it, which under W4A4 is as 4-bit codes. The experts' outputs return
unsummed, and the token's rank adds them in the spec's order. Two ranks pass a running sum in that order instead. So no
bit depends on the ranks.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..format import QuantizedTensor
from ..ops.codes import by_slot_on_codes
from ..ops.experts import combine
from ..ops.quantize import quantize
from ..ranks import Ranks
from ..sync.store import ExpertStore


class Exchange:
    """Runs one model's expert layers. `everyone` shares the experts, and `peers` hold the same tokens as this rank.

    All of `everyone` must call it for each layer, with at least one token, and with the same `capacity`.
    """

    def __init__(self, everyone: Ranks, peers: Ranks) -> None:
        self.everyone, self._peers = everyone, peers
        self.capacity: int | None = None
        """A bound on each rank's tokens that fixes all shapes, as a CUDA graph needs. None sends the least."""

    def __call__(self, store: ExpertStore, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """Returns the layer's output for BF16 `hidden` [tokens, width]. The ids and weights are [tokens, top-k].

        An id of -1 goes to no expert.
        """
        tokens, each = len(hidden), -(-(self.capacity or len(hidden)) // self._peers.size)
        own = slice(self._peers.rank * each, (self._peers.rank + 1) * each)
        hidden, index, weights = (
            _filled(x[own], each, fill) for x, fill in ((hidden, 0), (index, -1), (weights.bfloat16(), 0))
        )
        activations = [hidden]
        if store.spec.activation_scale == "row":
            codes, scales, outer = quantize(hidden, "row", store.spec.four_over_six)
            activations = [codes, scales, outer[:, None]]
        rows = _Rows.of([index.short(), weights, *activations])
        if self.everyone.pass_a_sum and self._peers.size == 1:
            return _between_two(store, rows, bool(self.capacity))[:tokens]
        by_slot = _with_fixed_shapes(store, rows) if self.capacity else _routed_only(store, rows, index)
        return self._peers.all_gather(combine(by_slot, index, weights, store.spec), 0)[:tokens]


class _Rows(NamedTuple):
    """Tokens as rows of bytes, so that one collective carries their ids, routing weights and activations."""

    data: Tensor
    fields: list[tuple[torch.dtype, int]]
    """Each part's type, and its bytes in a row."""

    @classmethod
    def of(cls, parts: list[Tensor]) -> "_Rows":
        data = [part.view(torch.uint8) for part in parts]
        return cls(torch.cat(data, 1), [(part.dtype, raw.shape[1]) for part, raw in zip(parts, data)])

    def parts(self, data: Tensor) -> list[Tensor]:
        """Splits any rank's rows into their parts. They are copies, as kernels need them contiguous and aligned."""
        pieces = zip(data.split([size for _, size in self.fields], 1), self.fields)
        return [piece.clone(memory_format=torch.contiguous_format).view(dtype) for piece, (dtype, _) in pieces]


def _filled(x: Tensor, rows: int, value: int) -> Tensor:
    return (x if len(x) == rows else pad(x, (0, 0, 0, rows - len(x)), value=value)).contiguous()


def _run(store: ExpertStore, index: Tensor, weights: Tensor, *activations: Tensor) -> Tensor:
    """Returns the outputs [tokens, top-k, width] of this rank's experts, with zeros for those of other ranks."""
    index = index.int() - store.held.start
    if len(activations) == 1:
        return store.packed().by_slot(activations[0], index, weights)
    codes, scales, outer = activations
    return by_slot_on_codes(store.packed(), QuantizedTensor(codes, scales, outer[:, 0]), index, weights)


def running_sum(store: ExpertStore, by_slot: Tensor, index: Tensor, weights: Tensor, returned: int) -> Tensor:
    """Sums the outputs [tokens, top-k, width] of two ranks, each of which has zeros for the other's experts.

    The first rank has the lower ids, so it begins each token's sum, and the second goes on from that in FP32. The
    second rank returns all tokens' results, and the first those of the first `returned` tokens.
    """
    ranks, shape = store.ranks, (len(index), store.hidden)
    if ranks.rank == 0:
        ranks.send(combine(by_slot, index, weights, store.spec, dtype=torch.float32), 1)
        return ranks.receive((returned, store.hidden), torch.bfloat16, 1)
    total = combine(by_slot, index, weights, store.spec, start=ranks.receive(shape, torch.float32, 0))
    ranks.send(total[:returned], 0)
    return total


def _between_two(store: ExpertStore, rows: _Rows, equal: bool) -> Tensor:
    """Sends every token to the other rank, as nearly all have an expert there. `equal` says that both have as many."""
    ranks, own = store.ranks, len(rows.data)
    if equal:
        first, both = own, ranks.all_gather(rows.data, 0)
    else:
        counts = ranks.all_gather(torch.tensor([own], device=rows.data.device), 0).tolist()
        first, both = counts[0], ranks.all_to_all(rows.data.repeat(2, 1), [own, own], counts)
    ids, weights, *activations = rows.parts(both)
    total = running_sum(store, _run(store, ids, weights, *activations), ids.int(), weights, first)
    return total[first:] if ranks.rank else total


def _with_fixed_shapes(store: ExpertStore, rows: _Rows) -> Tensor:
    """Sends every token to every rank, and leaves room for all of its outputs on each, as any routing must fit."""
    return store.ranks.reduce_scatter(_run(store, *rows.parts(store.ranks.all_gather(rows.data, 0))))


def _routed_only(store: ExpertStore, rows: _Rows, index: Tensor) -> Tensor:
    """Sends a token once to each rank that has one of its experts. The CPU must wait to learn the sizes."""
    ranks = store.ranks
    shares = [ranks.share(store.experts, rank) for rank in range(ranks.size)]
    starts, stops = index.new_tensor([(share.start, share.stop) for share in shares]).T[..., None, None]
    routed = (index >= starts) & (index < stops)  # [ranks, tokens, top-k]
    visits = routed.any(2)
    counts = torch.stack([visits.sum(1), routed.sum((1, 2))], 1)
    ones = [1] * ranks.size
    tokens_out, pairs_out, tokens_in, pairs_in = torch.cat([counts, ranks.all_to_all(counts, ones, ones)], 1).T.tolist()

    arrived = ranks.all_to_all(rows.data[visits.nonzero()[:, 1]], tokens_out, tokens_in)
    if len(arrived):
        ids, weights, *activations = rows.parts(arrived)
        # Both sides list the (token, expert) pairs by rank, then by token, then by slot.
        tokens, slots = ((ids >= store.held.start) & (ids < store.held.stop)).nonzero().T
        pairs = (x.view(torch.uint8)[tokens].view(x.dtype) for x in activations)
        outputs = _run(store, ids[tokens, slots][:, None], weights[tokens, slots][:, None], *pairs)[:, 0]
    else:
        outputs = arrived.new_empty(0, store.hidden, dtype=torch.bfloat16)

    by_slot = outputs.new_zeros(*index.shape, store.hidden)
    _, tokens, slots = routed.nonzero().T
    by_slot[tokens, slots] = ranks.all_to_all(outputs, pairs_in, pairs_out)
    return by_slot
