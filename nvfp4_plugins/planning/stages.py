"""What one GPU of each of Megatron's pipeline stages holds."""

import functools
import itertools
from typing import NamedTuple

from .job import Job
from .layouts import stage_layers
from .shape import Shape


class Stage(NamedTuple):
    """What one GPU of a pipeline stage holds. Weights are counted in parameters."""

    layers: int
    under_way: int
    """The number of micro-batches in flight, whose activations it holds at once. The last stage has 1."""
    dense: float
    experts: float
    owned: float
    """The parameters whose optimizer state it owns under the distributed optimizer."""

    @property
    def held(self) -> float:
        return self.dense + self.experts


def stages(job: Job) -> list[Stage]:
    """Returns the distinct pipeline stages. Of equal ones it keeps the first, which has the most in flight."""
    layout = job.layout
    return _stages(job.shape, job.learner_gpus, layout.tensor, layout.pipeline, layout.expert)


@functools.lru_cache(4096)
def _stages(shape: Shape, gpus: int, tensor: int, pipeline: int, expert: int) -> list[Stage]:
    found: dict[tuple[object, ...], Stage] = {}
    edges = itertools.accumulate(stage_layers(shape.layers, pipeline), initial=0)
    for place, (first, end) in enumerate(itertools.pairwise(edges)):
        last = place == pipeline - 1
        ends = shape.embeddings if pipeline == 1 else shape.head * (place == 0 or last)
        dense = sum(shape.dense_by_layer[first:end]) + ends + shape.beside_layers * (place == 0)
        whole = shape.unsharded * (end - first) / shape.layers
        experts = shape.expert * shape.experts * sum(first <= index < end for index in shape.expert_layers)
        held = whole + (dense - whole) / tensor, experts / expert
        stage = Stage(end - first, pipeline - place, *held, (dense + experts) * pipeline / gpus)
        found.setdefault((held, end - first, last), stage)
    return list(found.values())
