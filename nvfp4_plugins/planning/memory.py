"""Fits a job onto its GPUs. All sizes are bytes on one GPU."""

import math
from typing import NamedTuple

from ..models.recompute import SHARE_OF_SPARE_MEMORY
from .gpus import GIB, NODE
from .job import Job

MAX_SEQUENCES = 256
"""verl's default for one sampler."""
_CONTEXTS, _SAMPLER_WORKSPACE = 3 * GIB, 4 * GIB
_PASS_TOKENS = (16384, 12288, 8192, 4096)


class Placement(NamedTuple):
    """How the learner and the samplers use the memory of their GPUs."""

    learner_bytes: float
    pass_tokens: int
    offload: bool
    """Whether the learner's state waits in CPU memory during rollouts."""
    ranks: int
    """A sampler's tensor parallel size."""
    sampler_share: float
    """vLLM's `gpu_memory_utilization`."""
    weight_bytes: float
    cache_tokens: int
    """How many tokens one sampler's KV cache holds."""
    sequence_tokens: int = 0
    """The room that a sequence takes there whatever its length, in tokens."""


def learner_bytes(job: Job, tokens: int) -> float:
    """The learner's peak memory with `tokens` in a pass."""
    return _peak_bytes(job, tokens, kept_attention(job, tokens) * _attention_bytes(job, tokens))


def kept_attention(job: Job, tokens: float) -> float:
    """The share of the layers whose attention output the learner keeps, so that it need not recompute it."""
    if not job.setting.strict:
        return 0.0
    room = SHARE_OF_SPARE_MEMORY * max(0, job.cluster.gpu.memory - _peak_bytes(job, tokens, 0))
    return min(1.0, room / _attention_bytes(job, tokens))


def _attention_bytes(job: Job, tokens: float) -> float:
    return 2 * tokens * job.shape.attention_width * (job.shape.attention_layers + job.shape.window_layers)


def _peak_bytes(job: Job, tokens: float, kept: float) -> float:
    """The learner's peak memory if it keeps `kept` bytes of attention outputs.

    It assumes FSDP2, recomputation of each layer, and FP32 weights, gradients and Adam, whose step makes one more copy.
    """
    shape, gpus = job.shape, job.learner_gpus
    layer = (shape.parameters - shape.embeddings) / shape.layers
    gathered = 10 * layer + 4 * shape.embeddings
    recomputed = 2 * shape.top_k * (3 * shape.hidden + 6 * shape.inner) + 16 * shape.attention_width
    activations = kept + tokens * (2 * shape.hidden * shape.layers + max(recomputed, 4 * shape.vocabulary))
    state = 4 * shape.parameters / gpus
    return _CONTEXTS + 4 * state + max(state, gathered + activations)


def cache_tokens(memory: float, weight_bytes: float, token_bytes: int) -> int:
    """How many tokens of KV cache fit into a sampler's `memory`, beside its weights and its workspace."""
    return max(0, int((memory - weight_bytes - _SAMPLER_WORKSPACE) / token_bytes))


def placements(job: Job) -> list[Placement]:
    """One placement for each tensor parallel size that divides the GPUs, whether it fits or not."""
    shape, memory = job.shape, job.cluster.gpu.memory
    sizes = [max(tokens, job.work.longest) for tokens in _PASS_TOKENS]
    tokens = next((size for size in sizes if learner_bytes(job, size) <= memory), sizes[-1])
    resident = 12 * shape.parameters / job.learner_gpus
    offload = resident > memory / 4
    # verl also builds samplers on a separate learner's GPUs, with the same share.
    share = math.floor(20 * (0.9 - (_CONTEXTS + resident * (not offload)) / memory)) / 20
    found = []
    for ranks in (1, 2, 4, NODE):
        if job.sampler_gpus % ranks == job.learner_gpus % ranks == 0 and shape.splits_over(ranks):
            whole = 2 * shape.head * job.setting.strict  # the embedding is not split
            weights = whole + (job.weight_bytes - whole) / ranks
            token = shape.cache_bytes(ranks, job.setting.kv_cache)
            cache = cache_tokens(share * memory, weights, token)
            fixed = math.ceil(shape.sequence_bytes(ranks, job.setting.strict, job.setting.kv_cache) / token)
            found.append(Placement(learner_bytes(job, tokens), tokens, offload, ranks, share, weights, cache, fixed))
    return found


def misfit(job: Job, placement: Placement) -> str | None:
    """What rules the job out: "learner", "batch" or "sampler". None if it fits."""
    if placement.learner_bytes > job.cluster.gpu.memory:
        return "learner"
    if job.work.batch % job.work.batch_unit(job.learner_gpus, job.setting.updates):
        return "batch"
    return "sampler" if placement.cache_tokens < job.work.longest + placement.sequence_tokens else None
