"""The ways to split a learner over its GPUs that verl and the plugin accept."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from .gpus import NODE

if TYPE_CHECKING:
    from .shape import Shape

LEARNERS = ("fsdp2", "megatron")
PASS_TOKENS = (16384, 12288, 8192, 4096)
_MAX_STAGES, _MAX_CONTEXT = 32, 16


class Layout(NamedTuple):
    """A learner and its parallel sizes. The GPUs that are left over are data parallel."""

    learner: str = "fsdp2"
    tensor: int = 1
    context: int = 1
    """Under FSDP2, the size of Ulysses sequence parallelism."""
    pipeline: int = 1
    expert: int = 1
    cpu_optimizer: bool = False
    """Whether Megatron keeps Adam's state in CPU memory, and steps there."""
    most_tokens: int = PASS_TOKENS[0]
    """Limits one GPU's tokens per pass, unless a sequence needs more. A lower limit shortens the pipeline bubble."""

    @property
    def megatron(self) -> bool:
        return self.learner == "megatron"

    @property
    def sequence_ranks(self) -> int:
        """The GPUs that divide a pass's tokens among them."""
        return self.tensor * self.context

    def replicas(self, gpus: int) -> int:
        """The data parallel size."""
        return gpus // (self.sequence_ranks * self.pipeline)

    def __str__(self) -> str:
        if not self.megatron:
            return "fsdp2" + f" SP{self.context}" * (self.context > 1)
        sizes = {"TP": self.tensor, "CP": self.context, "PP": self.pipeline, "EP": self.expert}
        parts = [f"{name}{size}" for name, size in sizes.items() if size > 1]
        return " ".join(["megatron", *parts, *["CPU-Adam"] * self.cpu_optimizer])


def stage_layers(layers: int, stages: int) -> list[int]:
    """The layers of each pipeline stage. If they do not divide, the first and the last stage get fewer."""
    counts = [each := -(-layers // stages)] * stages
    short = each * stages - layers
    counts[0] -= short // 2
    counts[-1] -= short - short // 2
    return counts


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, most + 1) if number % size == 0]


def fsdp_layouts(shape: "Shape", gpus: int) -> Iterator[Layout]:
    """Yields the FSDP2 layouts by increasing Ulysses size. Models with delta nets cannot use Ulysses."""
    sizes = _divisors(gpus, 1 if shape.delta_nets else _MAX_CONTEXT)
    return (Layout(context=size) for size in sizes if size == 1 or shape.splits_over(size))


def megatron_layouts(shape: "Shape", gpus: int, cpu_optimizer: bool) -> Iterator[Layout]:
    """Yields the Megatron layouts that keep alignment strict. A model that cannot be strict there has none."""
    if not shape.suits_megatron:
        return
    for pipeline in _divisors(gpus, _MAX_STAGES):
        if min(stage_layers(shape.layers, pipeline)) < 1:
            continue
        stage = gpus // pipeline
        experts = [size for size in _divisors(shape.experts, shape.experts) if stage % size == 0]
        limits = (16384, 8192, 4096) if pipeline > 1 else PASS_TOKENS[:1]
        for tensor, context in itertools.product((1, 2, 4, NODE), _divisors(stage, _MAX_CONTEXT)):
            if stage % (tensor * context) or not (shape.shards_over(tensor) and shape.splits_over(tensor * context)):
                continue
            # megatron-core 0.18 does not add up whole experts' gradients over tensor ranks without expert parallelism.
            for expert, limit in itertools.product(experts[tensor > 1 :], limits):
                yield Layout("megatron", tensor, context, pipeline, expert, cpu_optimizer, limit)
