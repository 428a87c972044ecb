"""One rank's parameters of a described model, in modules that have transformers' names and no forward of their own.

Ranks split each linear's outputs and all-gather them. No sum crosses ranks, so the bits do not depend on their number.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..decoder.blocks import (
    Attention,
    Block,
    Body,
    Convolution,
    DeltaNet,
    Description,
    Experts,
    LatentAttention,
    Layer,
    Linear,
    Mlp,
    Norm,
    Router,
)
from ..decoder.forward import centred_factor
from ..ranks import Ranks
from ..spec import ExecutionSpec
from .exchange import Exchange
from .experts import StoredExperts


class Matmul(NamedTuple):
    """Linears that read the same input, stacked into one matrix. Their parameters are views of it."""

    weight: Tensor
    bias: Tensor | None
    widths: list[int]
    """How many of each linear's outputs this rank computes."""
    gathered: bool
    """Whether the ranks all-gather those outputs."""


def own_heads(heads: int, ranks: Ranks) -> slice:
    """Returns the heads that this rank computes. With fewer heads than ranks, several ranks hold each head."""
    first = ranks.rank * heads // ranks.size
    return slice(first, first + max(1, heads // ranks.size))


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Parameters:
    """Allocates the parameters on torch's default device, without initializing them."""

    def __init__(
        self, description: Block, spec: ExecutionSpec, ranks: Ranks, tied: bool, exchange: Exchange | None = None
    ) -> None:
        self.root, self._ranks, self.exchange = nn.Module(), ranks, exchange
        self.modules: dict[Block, Any] = {description: self.root}
        self.matmuls: dict[Linear, Matmul] = {}
        """The stacked matmuls, keyed by the first of their linears."""

        layers = [block for _, block in description.walk() if isinstance(block, Layer)]
        layer_of = {block: index for index, layer in enumerate(layers) for _, block in layer.walk()}
        for path, block in description.walk():
            if block not in self.modules:
                parent, _, name = path.rpartition(".")
                self.modules[block] = self._module(block, spec, layer_of.get(block, 0), len(layers))
                self.root.get_submodule(parent).add_module(name, self.modules[block])
        if tied and isinstance(description, Description):
            weight = self.modules[description.head].weight = self.modules[description.body.embedding].weight
            self.matmuls[description.head] = Matmul(weight, None, [len(weight)], False)
        for block, module in self.modules.items():
            if isinstance(block, Attention):
                self._stack([block.q, block.k, block.v])
                module.rows = own_heads(block.heads, ranks)  # the rows of the sinks that this rank holds
            elif isinstance(block, LatentAttention):
                self._stack([block.q_down or block.q, block.kv_down])
            elif isinstance(block, DeltaNet):
                self._split_delta_net(block)
            elif isinstance(block, Mlp):
                self._stack([block.gate, block.up])
            elif isinstance(block, Linear) and not hasattr(module, "weight"):
                self._stack([block])

    @torch.no_grad()
    def load(self, source: str, tensor: Tensor) -> None:
        """Writes this rank's part of a whole tensor, given by its dotted name below `root`."""
        path, _, attribute = source.rpartition(".")
        owner = self.root.get_submodule(path)
        if isinstance(owner, StoredExperts):
            owner.load_bias(attribute, tensor)
        else:
            own = tensor[getattr(owner, "rows", slice(None))]
            getattr(owner, attribute).copy_(centred_factor(own) if owner.centred else own)

    def _module(self, block: Block, spec: ExecutionSpec, layer: int, layers: int) -> nn.Module:
        if isinstance(block, Experts):
            shape, spec = (block.count, block.width, block.inner), spec.for_layer(layer, layers)
            return StoredExperts(
                layer, shape, spec, self._ranks, biased=block.biased, clamp=block.clamp, exchange=self.exchange
            )
        module: Any = nn.Module()
        if isinstance(block, Body):
            module.layers = nn.ModuleList()
        # A zero-centred norm stores its factor, 1 + weight, in FP32.
        module.centred = centred = isinstance(block, Norm) and block.centred
        for name, size in {} if isinstance(block, Linear) else block.tensors().items():
            dtype = torch.float32 if centred or (isinstance(block, Router) and name == block.bias) else torch.bfloat16
            if isinstance(block, Attention | DeltaNet | Convolution):
                size = (size[0] // self._ranks.size, *size[1:])
            module.register_parameter(name, _parameter(torch.empty(size, dtype=dtype)))
        return module

    def _split_delta_net(self, block: DeltaNet) -> None:
        self._stack(block.projections)
        channels, size = list[int](), block.head_size
        for first, heads in (
            (0, block.key_heads),
            (block.key_heads, block.key_heads),
            (2 * block.key_heads, block.heads),
        ):
            own = own_heads(heads, self._ranks)
            channels += range((first + own.start) * size, (first + own.stop) * size)
        self.modules[block].rows, self.modules[block.convolution].rows = own_heads(block.heads, self._ranks), channels
        if not block.grouped:
            self.modules[block.projections[0]].rows = channels

    def _stack(self, linears: Sequence[Linear]) -> None:
        """Stacks linears into one matmul. Each module also gets `rows`, the slice of the whole weight that it holds."""
        ranks, first = self._ranks, linears[0]
        gathered = ranks.size > 1 and all(not block.heads and block.outputs % ranks.size == 0 for block in linears)
        for block in linears:
            # Outputs that are split evenly over the ranks are treated as heads of size 1.
            units = block.heads or (block.outputs if gathered else 1)
            own, size = own_heads(units, ranks), block.outputs // units
            self.modules[block].rows = slice(own.start * size, own.stop * size)
        modules = [self.modules[block] for block in linears]
        widths = [module.rows.stop - module.rows.start for module in modules]
        weight = torch.empty(sum(widths), first.inputs, dtype=torch.bfloat16)
        bias = weight.new_zeros(sum(widths)) if any(block.bias for block in linears) else None
        for index, (block, module) in enumerate(zip(linears, modules)):
            module.weight = _parameter(weight.split(widths)[index])
            if block.bias and bias is not None:
                module.bias = _parameter(bias.split(widths)[index])
        self.matmuls[first] = Matmul(weight, bias, widths, gathered)
