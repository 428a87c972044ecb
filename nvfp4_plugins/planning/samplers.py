"""The ways to split a sampler over GPUs that verl, vLLM and the plugin accept, and the load of its busiest rank."""

from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from .gpus import NODE
from .job import Job

Numbers = Any
"""A number, or an array of them."""

MAX_SEQUENCES, PREFILL_CHUNK = 256, 8192
"""verl's defaults for the sequences and the tokens of one step. They hold for each data-parallel group."""
TENSOR_SIZES, _EXPERT_SIZES = (1, 2, 4, NODE), (2, 4, NODE, 2 * NODE, 4 * NODE, 8 * NODE)
_FP8_BLOCK = 128


class Sampler(NamedTuple):
    """One replica: `data` groups of `tensor` ranks. A group has its own requests, and all ranks share the experts."""

    tensor: int = 1
    data: int = 1

    @property
    def gpus(self) -> int:
        return self.tensor * self.data

    def expert_parallel(self, job: Job) -> bool:
        """Whether several ranks each hold whole experts. Stock slices them, unless that would cut FP8's blocks."""
        cuts_blocks = job.setting.baseline and job.shape.inner % (_FP8_BLOCK * self.tensor) > 0
        return self.gpus > 1 and (job.setting.spec is not None or self.data > 1 or cuts_blocks)

    def describe(self, job: Job) -> str:
        """Names the parallel sizes that verl is given."""
        return f"TP{self.tensor}" + f" DP{self.data}" * (self.data > 1) + f" EP{self.gpus}" * self.expert_parallel(job)


ONE_GPU = Sampler()


def divides(job: Job, sampler: Sampler) -> bool:
    """Whether it divides the heads and both sides' GPUs. verl also builds samplers on a separate learner's GPUs."""
    even = job.sampler_gpus % sampler.gpus == job.learner_gpus % sampler.gpus == 0
    return even and job.shape.splits_over(sampler.tensor)


def data_parallel_samplers(job: Job) -> Iterator[Sampler]:
    """Yields the samplers with data-parallel attention, for which the plugin needs strict alignment."""
    if job.setting.strict or not job.setting.spec:
        for gpus in (size for size in _EXPERT_SIZES if job.shape.experts % size == 0):
            yield from (Sampler(tensor, gpus // tensor) for tensor in TENSOR_SIZES if tensor < gpus)


def busiest(mean: Numbers, variance: Numbers, ranks: int, most: Numbers) -> Numbers:
    """The expected largest of the ranks' loads, for which all of them wait. No load can exceed `most`."""
    # This is Blom's approximation for the largest of several normal values.
    return np.minimum(most, mean + NormalDist().inv_cdf((ranks - 3 / 8) / (ranks + 1 / 4)) * np.sqrt(variance))
