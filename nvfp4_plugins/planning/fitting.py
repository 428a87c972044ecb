"""Finds the learner's layout for a job, and the GPUs on which a job would fit."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from .costs import Costs
from .gpus import GPUS, MAX_GPUS, NODE, Cluster
from .job import Job
from .layouts import LEARNERS, Layout, fsdp_layouts, megatron_layouts
from .memory import learner_misfit, learner_place, misfit, placements, sync_bytes
from .simulator import draw_lengths

_COUNTS = sorted({*range(1, NODE + 1), *(n for k in range(10) for n in (NODE << k, 3 * NODE << k) if n <= MAX_GPUS)})


def _tiers(job: Job) -> Iterator[list[Job]]:
    """Groups of layouts. A later group is used only if nothing in the earlier ones fits."""
    shape, gpus = job.shape, job.learner_gpus
    fsdp = list(fsdp_layouts(shape, gpus)) if "fsdp2" in job.learners else []

    def megatron(cpu_optimizer: bool) -> list[Layout]:
        return list(megatron_layouts(shape, gpus, cpu_optimizer)) if "megatron" in job.learners else []

    def jobs(layouts: list[Layout]) -> list[Job]:
        return [dataclasses.replace(job, layout=layout) for layout in layouts]

    if gpus <= NODE:  # FSDP2 needs no further packages, and its costs are the ones that were measured
        yield from (jobs(fsdp[:1]), jobs(fsdp[1:]))
    yield jobs(fsdp * (gpus > NODE) + megatron(False))
    yield jobs(megatron(True))


@functools.lru_cache(64)
def _ranked(job: Job) -> tuple[list[Layout], Layout]:
    """Returns the layouts whose learner fits, fastest first, and the least demanding layout even if none fits."""
    work, tried = job.work, [job]
    lengths = work.prompt + draw_lengths(work, 1)[: work.batch // job.setting.updates].ravel()

    def seconds(each: Job) -> float:
        return Costs(each).update(lengths, learner_place(each)[0], offload=False)

    for tier in _tiers(job):
        if fitting := [each for each in tier if not learner_misfit(each, learner_place(each)[1])]:
            return [each.layout for each in sorted(fitting, key=seconds)], min(fitting, key=sync_bytes).layout
        tried += tier

    def distance(each: Job) -> tuple[int, float]:
        part = learner_misfit(each, size := learner_place(each)[1])
        return {"batch": (0, each.replicas), "cpu": (2, size)}.get(part or "", (1, size))

    return [], min(tried[1:] or tried, key=distance).layout


def _fits(job: Job) -> bool:
    return any(not misfit(job, placement) for placement in placements(job))


def lay_out(job: Job) -> Job:
    """Returns the job with the fastest layout that fits, or else with the layout that comes closest."""
    # Reset the fields that do not affect the layout, so that such settings share one cached search.
    precision = "nvfp4" if job.setting.spec else "bf16"
    plain = dataclasses.replace(job.setting, precision=precision, off_policy=0, ratio="own")
    ranked, lightest = _ranked(dataclasses.replace(job, setting=plain))
    if not _fits(fallback := dataclasses.replace(job, layout=lightest)):
        return fallback
    return next(filter(_fits, (dataclasses.replace(job, layout=layout) for layout in ranked)), fallback)


def _on(job: Job, cluster: Cluster) -> Job | None:
    """Returns the job moved to `cluster`, with a larger batch if it needs one, or None if it does not fit."""
    unit = job.work.batch_unit(cluster.gpus, job.setting.updates)
    for batch in dict.fromkeys((job.work.batch, -(-job.work.batch // unit) * unit)):
        moved = dataclasses.replace(job, cluster=cluster, work=dataclasses.replace(job.work, batch=batch))
        if _fits(lay_out(moved)):
            return moved
    return None


def _fewest(job: Job, cluster: Cluster) -> Job | None:
    """Returns the job on `cluster`, or else on the smallest larger one of the usual sizes that fits, or None."""
    # A sampler's memory does not grow with the cluster, so give up at once if it cannot hold one sequence.
    largest = dataclasses.replace(job, cluster=cluster._replace(gpus=MAX_GPUS), layout=Layout())
    if all(each.cache_tokens < job.work.longest + each.sequence_tokens for each in placements(largest)):
        return None
    counts = [cluster.gpus, *(count for count in _COUNTS if count > cluster.gpus)]
    return next(filter(None, (_on(job, cluster._replace(gpus=count)) for count in counts)), None)


def remedies(jobs: Sequence[Job]) -> list[str]:
    """Lists changes to the command's arguments, each of which would make the smallest of these jobs fit."""
    given = min(jobs, key=lambda job: (job.weight_bytes, job.setting.sampler_gpus))
    job = dataclasses.replace(given, setting=dataclasses.replace(given.setting, sampler_gpus=0), layout=Layout())
    cluster, spec = job.cluster, job.setting.spec
    if not (found := [_fewest(job, cluster)])[0]:
        if spec and spec.bf16_last_layers:
            setting = dataclasses.replace(job.setting, spec=spec.replace(bf16_last_layers=0))
            found.append(_fewest(dataclasses.replace(job, setting=setting), cluster))
        larger = (gpu for gpu in GPUS.values() if gpu.memory > cluster.gpu.memory)
        found.append(next(filter(None, (_fewest(job, cluster._replace(gpu=gpu)) for gpu in larger)), None))
    if others := tuple(set(LEARNERS) - set(job.learners)):
        found.append(_fewest(dataclasses.replace(job, learners=others), cluster))
    return [
        f"--gpus {each.cluster}"
        + f" --batch {each.work.batch}" * (each.work != given.work)
        + " --sampler-gpus 0" * bool(given.setting.sampler_gpus)
        + f" --learner {each.learners[0]}" * (each.learners != job.learners)
        + " --bf16-last-layers 0" * (each.setting.spec != spec)
        for each in filter(None, found)
    ]
