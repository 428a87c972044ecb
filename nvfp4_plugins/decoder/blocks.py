"""The typed blocks that describe a decoder-only model. They are data, with no arithmetic.

A block's `name` is that of its module in transformers, inside the parent block's module. Blocks compare by identity.
Each field with a default is a feature that the default leaves off.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal, TypeVar

from ..operands import Clamp, delta_page_size

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """One module of a model. Its child blocks are the fields that hold blocks."""

    name: str

    def tensors(self) -> Shapes:
        """The shape of each tensor that the block's own module has in a state dict."""
        return {}

    def children(self) -> Iterator["Block"]:
        """Yields the direct child blocks, in the order of the fields."""
        for value in vars(self).values():
            yield from (part for part in (value if isinstance(value, tuple) else [value]) if isinstance(part, Block))

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Block"]]:
        """Yields this block and all blocks below it, each with its module's dotted name."""
        yield (path := f"{prefix}.{self.name}".strip(".")), self
        for child in self.children():
            yield from child.walk(path)


@dataclasses.dataclass(frozen=True, eq=False)
class Linear(Block):
    """A linear layer, whose outputs a sampler splits across its tensor-parallel ranks.

    If `heads` is set, each rank keeps whole heads to itself. Otherwise the outputs are all-gathered.
    """

    inputs: int
    outputs: int
    heads: int | None
    bias: bool = False

    def tensors(self) -> Shapes:
        return {"weight": (self.outputs, self.inputs), **({"bias": (self.outputs,)} if self.bias else {})}


@dataclasses.dataclass(frozen=True, eq=False)
class Embedding(Block):
    """The token embedding, whose output is multiplied by `scale`."""

    vocabulary: int
    width: int
    scale: float = 1.0

    def tensors(self) -> Shapes:
        return {"weight": (self.vocabulary, self.width)}


@dataclasses.dataclass(frozen=True, eq=False)
class Norm(Block):
    """RMSNorm over each group of `width` consecutive values."""

    width: int
    eps: float
    centred: bool = False
    """Whether the factor is 1 + weight, in FP32."""

    def tensors(self) -> Shapes:
        return {"weight": (self.width,)}


@dataclasses.dataclass(frozen=True, eq=False)
class Rope(Block):
    """Rotates the first `2 * len(frequencies)` values of each head, as two halves."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Attention(Block):
    """Causal grouped-query attention. Its cache holds `kv_heads` keys and values of `head_size` for each token."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    q: Linear
    k: Linear
    v: Linear
    output: Linear
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    clip: float | None = None
    """The largest magnitude of a query, key or value, after the norms."""
    multiplier: float | None = None
    """Scales the attention scores in place of 1 / sqrt(head_size)."""
    gated: bool = False
    """Whether `q` gives each head a gate after its query. The gate's sigmoid scales the head's output."""
    window: int | None = None
    """How many keys a query sees, its own included."""
    sinks: bool = False
    """Whether each head's softmax has an attention sink: one more learned score, which has no value."""

    def tensors(self) -> Shapes:
        return {"sinks": (self.heads,)} if self.sinks else {}

    @property
    def scale(self) -> float:
        return self.head_size**-0.5 if self.multiplier is None else self.multiplier


@dataclasses.dataclass(frozen=True, eq=False)
class LatentAttention(Block):
    """Causal multi-head latent attention. Its cache holds each token's latent and one rotated key for all heads.

    A sampler's ranks split the heads, and each holds the whole cache.
    """

    layer: int
    heads: int
    rank: int
    """The size of the latent."""
    plain_size: int
    rotated_size: int
    """A head's query and key have `plain_size` values without RoPE, and then this many with it."""
    value_size: int
    q: Linear
    kv_down: Linear
    """Projects to the latent before its norm, followed by the key's RoPE part."""
    kv_norm: Norm
    kv_up: Linear
    """Expands the latent to each head's plain key and value. It is absorbed into the queries and outputs."""
    output: Linear
    q_down: Linear | None = None
    q_norm: Norm | None = None
    """If `q_down` and `q_norm` are set, `q` reads their low-rank output in place of the hidden states."""
    interleaved: bool = False
    """Whether RoPE pairs adjacent values instead of the two halves."""
    sharpening: float = 1.0
    """An extra factor on the attention scores, from YaRN's `mscale_all_dim`."""

    @property
    def head_size(self) -> int:
        return self.plain_size + self.rotated_size

    @property
    def cached_size(self) -> int:
        return self.rank + self.rotated_size

    @property
    def scale(self) -> float:
        return self.head_size**-0.5 * self.sharpening


@dataclasses.dataclass(frozen=True, eq=False)
class Convolution(Block):
    """A causal depthwise convolution, followed by SiLU."""

    channels: int
    taps: int

    def tensors(self) -> Shapes:
        return {"weight": (self.channels, 1, self.taps)}


@dataclasses.dataclass(frozen=True, eq=False)
class DeltaNet(Block):
    """A gated delta net. Its cache holds one page for each sequence. A sampler's ranks split it by key heads."""

    layer: int
    key_heads: int
    heads: int
    head_size: int
    projections: tuple[Linear, ...]
    """Together they produce the queries, keys, values, output gates, and the inputs for write strength and decay."""
    grouped: bool
    """Whether there are two projections whose outputs are grouped by key head. Otherwise there are four, and the first
    yields all queries, then all keys, then all values, which is the convolution's order.
    """
    convolution: Convolution
    norm: Norm
    output: Linear

    def tensors(self) -> Shapes:
        return {"A_log": (self.heads,), "dt_bias": (self.heads,)}

    def page_size(self, ranks: int = 1) -> int:
        """Returns the size of one sequence's state on each rank, in BF16 values."""
        channels, taps = self.convolution.channels, self.convolution.taps
        return delta_page_size(self.heads // ranks, self.head_size, channels // ranks, taps)


Mixer = TypeVar("Mixer", Attention, LatentAttention, DeltaNet)


@dataclasses.dataclass(frozen=True, eq=False)
class Mlp(Block):
    """A dense SwiGLU layer."""

    gate: Linear
    up: Linear
    down: Linear


@dataclasses.dataclass(frozen=True, eq=False)
class Router(Block):
    """Chooses `top_k` experts for each token. Every rank of a sampler holds all of it."""

    inputs: int
    experts: int
    top_k: int
    renormalize: bool = False
    """Whether the chosen experts' weights are scaled to a sum of 1."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """A sigmoid router computes its logits in FP32. The next three fields apply only to it."""
    bias: str | None = None
    """The name of an FP32 buffer that is added to the scores for the choice, but not for the weights."""
    groups: tuple[int, int] | None = None
    """(number of expert groups, number that may be chosen from). A group is ranked by its two best scores."""
    scale: float = 1.0
    biased: bool = False
    """Whether the logits have a learned `bias` parameter, as in a linear layer. It applies to either scoring."""

    def tensors(self) -> Shapes:
        biases = filter(None, (self.bias, "bias" if self.biased else None))
        return {"weight": (self.experts, self.inputs), **dict.fromkeys(biases, (self.experts,))}


@dataclasses.dataclass(frozen=True, eq=False)
class Experts(Block):
    """The routed SwiGLU experts, which the spec quantizes. Each rank of a sampler holds a range of whole experts."""

    count: int
    width: int
    inner: int
    biased: bool = False
    transposed: bool = False
    """Whether the module's matrices are [inputs, outputs], with the outputs of gate and up interleaved."""
    clamp: Clamp | None = None

    def tensors(self) -> Shapes:
        shapes: Shapes = {}
        for name, size in (("gate_up_proj", (2 * self.inner, self.width)), ("down_proj", (self.width, self.inner))):
            shapes[name] = (self.count, *(reversed(size) if self.transposed else size))
            if self.biased:
                shapes[f"{name}_bias"] = (self.count, size[0])
        return shapes


@dataclasses.dataclass(frozen=True, eq=False)
class Moe(Block):
    """A mixture-of-experts layer: the router, the routed experts and an optional shared expert."""

    router: Router
    experts: Experts
    shared: Mlp | None = None
    """An expert that runs for every token."""
    shared_gate: Linear | None = None
    """A linear layer with one output, whose sigmoid scales the shared expert's output."""


@dataclasses.dataclass(frozen=True, eq=False)
class Layer(Block):
    """Two branches, each of which reads the residual stream through a norm and adds its output to it."""

    attention_norm: Norm
    attention: Attention | LatentAttention | DeltaNet
    mlp_norm: Norm
    mlp: Mlp | Moe
    branch_scale: float = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Body(Block):
    """A language model without its head."""

    embedding: Embedding
    rope: Rope
    layers: tuple[Layer, ...]
    norm: Norm

    @property
    def attention(self) -> list[Attention | LatentAttention]:
        """The blocks that have a KV cache."""
        return [layer.attention for layer in self.layers if not isinstance(layer.attention, DeltaNet)]

    def mixers(self, kind: type[Mixer]) -> list[Mixer]:
        """Returns the token mixers of one kind: the attention, latent attention or delta net blocks."""
        return [layer.attention for layer in self.layers if isinstance(layer.attention, kind)]


@dataclasses.dataclass(frozen=True, eq=False)
class Multimodal(Block):
    """A language model beside a vision tower. Strict alignment is text-only, so no sampler holds the tower."""

    body: Body
    tower: str


@dataclasses.dataclass(frozen=True, eq=False)
class Description(Block):
    """A whole language model."""

    base: Body | Multimodal
    """What transformers calls the base model."""
    head: Linear
    classes: Mapping[type[Block], tuple[str, ...]]
    """For each kind of block, the qualified names of the module classes that it may replace."""
    logits_divisor: float = 1.0

    @property
    def body(self) -> Body:
        return self.base if isinstance(self.base, Body) else self.base.body
