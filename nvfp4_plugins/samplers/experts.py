"""The forward pass of one layer's stored experts, on one rank or on several."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..models.experts import BIASES, arrange_bias
from ..operands import Clamp
from ..ops.experts import combine
from ..ranks import ALONE, Ranks, exchange_pays
from ..spec import ExecutionSpec
from ..sync.store import ExpertStore
from .exchange import Exchange, running_sum


def run_experts(store: ExpertStore, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Returns the whole layer's output, with the same bits on any number of ranks. All ranks must call it.

    `hidden` and the result are BF16 [tokens, hidden size]. The ids and weights are [tokens, top-k].
    """
    if store.ranks.size == 1:
        return store.packed()(hidden, top_k_index, top_k_weights)
    if _takes_exchange(store, hidden, top_k_index):
        return Exchange(store.ranks, store.ranks)(store, hidden, top_k_index, top_k_weights)
    own = store.packed().by_slot(hidden, top_k_index - store.held.start, top_k_weights)
    if store.ranks.pass_a_sum and not torch.compiler.is_compiling():
        return running_sum(store, own, top_k_index, top_k_weights, len(hidden))
    return combine(store.ranks.all_reduce(own), top_k_index, top_k_weights, store.spec)


def _takes_exchange(store: ExpertStore, hidden: Tensor, top_k_index: Tensor) -> bool:
    # A graph cannot hold the exchange, and a scale for the whole batch would change if the ranks divided the tokens.
    if torch.compiler.is_compiling() or store.spec.activation_scale == "tensor":
        return False
    pays = exchange_pays(top_k_index.numel() * store.hidden, store.ranks.size)
    return pays and not (hidden.is_cuda and torch.cuda.is_current_stream_capturing())


class StoredExperts(nn.Module):
    """Replaces a transformers experts module in a sampler. `shape` is [experts, hidden size, intermediate size].

    All of `ranks` call it with the same tokens, unless there is an `exchange`, whose ranks then share the experts.
    """

    def __init__(
        self,
        layer: int,
        shape: Sequence[int],
        spec: ExecutionSpec,
        ranks: Ranks = ALONE,
        *,
        biased: bool = False,
        clamp: Clamp | None = None,
        exchange: Exchange | None = None,
    ) -> None:
        super().__init__()
        experts, hidden, inner = shape
        self.exchange, ranks = exchange, exchange.everyone if exchange else ranks
        self.nvfp4_store = ExpertStore(self, layer, experts, hidden, inner, spec, ranks, clamp)
        for name, size in zip(BIASES, (2 * inner, hidden)) if biased else ():
            bias = torch.zeros(len(self.nvfp4_store.held), size, dtype=torch.bfloat16)
            self.register_parameter(name, nn.Parameter(bias, requires_grad=False))

    @torch.no_grad()
    def load_bias(self, name: str, bias: Tensor) -> None:
        """Loads this rank's part of one of `BIASES`, given for all experts in transformers' layout."""
        held = self.nvfp4_store.held
        self.get_parameter(name).copy_(arrange_bias(bias[held.start : held.stop], name))

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return (self.exchange or run_experts)(self.nvfp4_store, hidden, top_k_index, top_k_weights)
