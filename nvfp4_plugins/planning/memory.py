"""Fits a job onto its cards. All sizes are bytes on one card."""

import math
from typing import NamedTuple

from .cards import GIB, NODE
from .job import Job

MAX_SEQUENCES = 256
"""verl's default for one sampler."""
_CONTEXTS, _SAMPLER_WORKSPACE = 3 * GIB, 4 * GIB
_PASS_TOKENS = (16384, 12288, 8192, 4096)


class Placement(NamedTuple):
    learner_bytes: float
    pass_tokens: int
    offload: bool
    """Whether the learner's state waits in the host's memory during rollouts."""
    ranks: int
    """Of one sampler."""
    sampler_share: float
    weight_bytes: float
    cache_tokens: int
    """Of one sampler."""


def learner_bytes(job: Job, tokens: int) -> float:
    """FSDP2 with FP32 weights, gradients and Adam, whose step makes one more copy. Each layer is recomputed."""
    shape, cards = job.shape, job.learner_cards
    layer = (shape.parameters - shape.embeddings) / shape.layers
    gathered = 10 * layer + 4 * shape.embeddings
    recomputed = 2 * shape.top_k * (3 * shape.hidden + 6 * shape.inner) + 16 * shape.attention_width
    activations = tokens * (2 * shape.hidden * shape.layers + max(recomputed, 4 * shape.vocabulary))
    state = 4 * shape.parameters / cards
    return _CONTEXTS + 4 * state + max(state, gathered + activations)


def placements(job: Job) -> list[Placement]:
    """One for each size of sampler that the cards can be divided into, whether it fits or not."""
    shape, memory = job.shape, job.cluster.card.memory
    sizes = [max(tokens, job.work.longest) for tokens in _PASS_TOKENS]
    tokens = next((size for size in sizes if learner_bytes(job, size) <= memory), sizes[-1])
    resident = 12 * shape.parameters / job.learner_cards
    offload = resident > memory / 4
    # verl also builds samplers on a separate learner's cards, with the same share.
    share = math.floor(20 * (0.9 - (_CONTEXTS + resident * (not offload)) / memory)) / 20
    found = []
    for ranks in (1, 2, 4, NODE):
        if job.sampler_cards % ranks == job.learner_cards % ranks == 0 and shape.splits_over(ranks):
            whole = 2 * shape.head * job.setting.strict  # the embedding is not split
            weights = whole + (job.weight_bytes - whole) / ranks
            cache = max(0, int((share * memory - weights - _SAMPLER_WORKSPACE) / shape.cache_bytes(ranks)))
            found.append(Placement(learner_bytes(job, tokens), tokens, offload, ranks, share, weights, cache))
    return found


def misfit(job: Job, placement: Placement) -> str | None:
    """The part that rules the job out, if any."""
    if placement.learner_bytes > job.cluster.card.memory:
        return "learner"
    if job.work.batch % job.work.batch_unit(job.learner_cards, job.setting.updates):
        return "batch"
    return "sampler" if placement.cache_tokens < job.work.longest else None
