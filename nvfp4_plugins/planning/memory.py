"""Fits a job onto its GPUs. All sizes are bytes on one GPU."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..models.recompute import SHARE_OF_SPARE_MEMORY
from .gpus import CPU_MEMORY, GIB, NODE
from .job import Job
from .layouts import PASS_TOKENS
from .samplers import PREFILL_CHUNK, TENSOR_SIZES, Sampler, data_parallel_samplers, divides
from .stages import Stage, stages

_CONTEXTS, _SAMPLER_WORKSPACE, _SYNC_BUCKET = 3 * GIB, 4 * GIB, 2 * GIB
_BUSIEST_RANK = 2
"""The assumed number of rows that the busiest expert-parallel rank receives, as a multiple of the mean."""


class Placement(NamedTuple):
    """How the learner and the samplers use the memory of their GPUs."""

    learner_bytes: float
    pass_tokens: int
    """The most tokens that one GPU computes in a pass."""
    offload: bool
    """Whether the learner's state waits in CPU memory during rollouts."""
    sampler: Sampler
    sampler_share: float
    """vLLM's `gpu_memory_utilization`."""
    weight_bytes: float
    cache_tokens: int
    """How many tokens the KV cache of one sampler holds, in each of its data-parallel groups."""
    sequence_tokens: int = 0
    """The cache space that a sequence takes regardless of its length, in tokens."""
    sync_bytes: float = 0
    """The peak during a weight sync, when both sides' weights are on the GPU."""


def learner_bytes(job: Job, tokens: int) -> float:
    """The learner's peak memory with `tokens` on each GPU in a pass."""
    return _peak_bytes(job, tokens, kept_attention(job, tokens) * _attention_bytes(job, tokens))


def kept_attention(job: Job, tokens: float) -> float:
    """The share of the layers whose attention output the learner keeps, so that it need not recompute it."""
    if not job.setting.strict or job.layout.pipeline > 1:
        return 0.0
    room = SHARE_OF_SPARE_MEMORY * max(0, job.cluster.gpu.memory - _peak_bytes(job, tokens, 0))
    return min(1.0, room / _attention_bytes(job, tokens))


def _attention_bytes(job: Job, tokens: float) -> float:
    return 2 * tokens * job.shape.attention_width * (job.shape.attention_layers + job.shape.window_layers)


def _peak_bytes(job: Job, tokens: float, kept: float) -> float:
    """The learner's peak memory if it keeps `kept` bytes of attention outputs. It recomputes each layer."""
    if job.layout.megatron:
        return _CONTEXTS + kept + max(_stage_bytes(job, stage, tokens) for stage in stages(job))
    # FSDP2 has FP32 weights, gradients and Adam, whose step makes one more copy.
    shape = job.shape
    gathered = 10 * _layer(job) + 4 * shape.embeddings
    activations = kept + tokens * (2 * shape.hidden * shape.layers + max(_recomputed(job), 4 * shape.vocabulary))
    state = 4 * shape.parameters / job.learner_gpus
    return _CONTEXTS + 4 * state + max(state, gathered + activations)


def _layer(job: Job) -> float:
    return (job.shape.parameters - job.shape.embeddings) / job.shape.layers


def _recomputed(job: Job) -> float:
    """One token's activations in the layer that is being recomputed."""
    shape = job.shape
    routed = 2 * shape.top_k * (3 * shape.hidden + 6 * shape.inner)
    if job.layout.expert > 1:  # the rows that arrive, and the rank's own on their way out and back
        routed = _BUSIEST_RANK * routed + 8 * shape.top_k * shape.hidden
    return routed + 16 * shape.attention_width


def _stage_state(job: Job, stage: Stage) -> float:
    """BF16 weights and FP32 gradients, and the distributed optimizer's FP32 weights and moments."""
    return 6 * stage.held + 12 * stage.owned * (not job.layout.cpu_optimizer)


def _stage_bytes(job: Job, stage: Stage, tokens: float) -> float:
    shape, layout = job.shape, job.layout
    # Each weight also has a BF16 gradient. Strict adds the gathered shards, their concatenation and its gradient.
    copies = 8 if job.setting.strict and layout.tensor > 1 else 2 / layout.tensor
    # Our experts are stacked, packed and dequantized for each pass.
    experts = (7 if job.setting.spec else 2) * shape.expert * shape.experts / layout.expert
    layer = copies * max(shape.dense_by_layer) + experts + tokens * _recomputed(job)
    head = (copies * shape.head + 4 * tokens * shape.vocabulary) * (stage.under_way == 1)
    return (
        _stage_state(job, stage) + 2 * tokens * shape.hidden * (stage.layers + 1) * stage.under_way + max(layer, head)
    )


def _resident_bytes(job: Job) -> float:
    """What the learner holds between its steps, unless it is offloaded."""
    if job.layout.megatron:
        return max(_stage_state(job, stage) for stage in stages(job))
    return 12 * job.shape.parameters / job.learner_gpus


def cpu_bytes(job: Job, offload: bool) -> float:
    """The CPU memory that the learner takes for each GPU."""
    if not job.layout.megatron:
        return _resident_bytes(job) * offload
    optimizer = 16 if job.layout.cpu_optimizer else 12 * offload  # a CPU optimizer also copies the gradients
    return max(2 * stage.held * offload + optimizer * stage.owned for stage in stages(job))


def sync_bytes(job: Job, offload: bool = True) -> float:
    """What the learner needs during a sync: at least its weights, one gathered layer and the bucket."""
    if job.layout.megatron:
        weights, layer = 2 * max(stage.held for stage in stages(job)), job.weight_bytes / job.shape.layers
    else:
        weights, layer = 4 * job.shape.parameters / job.learner_gpus, 4 * _layer(job)
    return _CONTEXTS + _SYNC_BUCKET + layer + (weights if offload else _resident_bytes(job))


def learner_place(job: Job) -> tuple[int, float]:
    """Returns the most tokens per pass that fit one GPU, or else the fewest possible, and the peak memory."""
    least = -(-job.work.longest // job.layout.sequence_ranks)
    for tokens in dict.fromkeys(max(size, least) for size in PASS_TOKENS if size <= job.layout.most_tokens):
        if (peak := learner_bytes(job, tokens)) <= job.usable_memory:
            break
    return tokens, peak


def cache_tokens(memory: float, weight_bytes: float, token_bytes: int) -> int:
    """How many tokens of KV cache fit into a sampler's `memory`, beside its weights and its workspace."""
    return max(0, int((memory - weight_bytes - _SAMPLER_WORKSPACE) / token_bytes))


def placements(job: Job) -> list[Placement]:
    """One placement for each sampler that divides the GPUs, whether it fits or not. The first has one GPU.

    Our tensor parallelism stays inside a node. Stock's spans several if it would not fit otherwise.
    """
    learner = learner_place(job)

    def of(samplers: Iterable[Sampler]) -> list[Placement]:
        return [_placement(job, sampler, *learner) for sampler in samplers if divides(job, sampler)]

    found = of(map(Sampler, TENSOR_SIZES))
    if not job.setting.spec and all(_sampler_misfit(job, each) for each in found):
        found += of(map(Sampler, (2 * NODE, 4 * NODE)))
    return found + of(data_parallel_samplers(job))


def _placement(job: Job, sampler: Sampler, tokens: int, peak: float) -> Placement:
    shape, setting, memory, resident = job.shape, job.setting, job.cluster.gpu.memory, _resident_bytes(job)
    ranks, routed, whole = (
        sampler.tensor,
        job.routed_bytes,
        2 * shape.head * setting.strict,
    )  # the embedding is not split
    weights = whole + (job.weight_bytes - whole - routed) / ranks + routed / sampler.gpus
    # A rank may get a prefill chunk of every group for two of its experts, and holds their inputs and outputs.
    exchanged = 8 * shape.hidden * PREFILL_CHUNK * sampler.data * (sampler.data > 1)
    token = shape.cache_bytes(ranks, setting.kv_cache)
    fixed = math.ceil(shape.sequence_bytes(ranks, setting.strict, setting.kv_cache) / token)

    def placed(offload: bool) -> Placement:
        # verl also builds samplers on a separate learner's GPUs, with the same share.
        share = math.floor(
            20 * (min(0.9, job.usable_memory / memory) - (_CONTEXTS + resident * (not offload)) / memory)
        )
        cache = cache_tokens(share / 20 * memory - exchanged, weights, token)
        syncing = weights + sync_bytes(job, offload)
        return Placement(peak, tokens, offload, sampler, share / 20, weights, cache, fixed, syncing)

    kept = placed(resident > memory / 4)
    return placed(True) if _sampler_misfit(job, kept) else kept


def learner_misfit(job: Job, peak: float) -> str | None:
    """Returns what rules out the layout: "learner" (GPU memory), "cpu" (CPU memory) or "batch". None if it fits."""
    if peak > job.usable_memory:
        return "learner"
    if job.layout.cpu_optimizer and cpu_bytes(job, True) > CPU_MEMORY:
        return "cpu"
    return "batch" if job.work.batch % job.work.batch_unit(job.replicas, job.setting.updates) else None


def _sampler_misfit(job: Job, placement: Placement) -> str | None:
    if placement.cache_tokens < job.work.longest + placement.sequence_tokens:
        return "sampler"
    return "sync" if placement.sync_bytes > job.usable_memory else None


def misfit(job: Job, placement: Placement) -> str | None:
    """What rules the job out: a `learner_misfit`, "sampler" or "sync". None if it fits."""
    return learner_misfit(job, placement.learner_bytes) or _sampler_misfit(job, placement)
