"""Seconds of a learner's collectives, from the links' data sheets. None of them has been timed."""

from .gpus import NETWORK, NODE
from .job import Job
from .stages import Stage

COLLECTIVE = 10e-6
"""The fixed time of one collective inside a node."""
_OWN_NETWORK = NETWORK / NODE


def _all_to_all(job: Job, sent: float, ranks: int) -> float:
    """Each of `ranks` neighbouring GPUs divides `sent` bytes among them all."""
    if ranks == 1:
        return 0.0
    return COLLECTIVE + sent * max((1 - 1 / ranks) / job.cluster.gpu.link, (1 - NODE / ranks) / _OWN_NETWORK)


def exchanges(job: Job, tokens: float) -> float:
    """Times the collectives of one forward pass with `tokens` on each GPU. None of them overlaps with compute."""
    shape, layout, strict = job.shape, job.layout, job.setting.strict
    routed = 2 * len(shape.expert_layers) * _all_to_all(job, 2 * tokens * shape.top_k * shape.hidden, layout.expert)
    # Strict attention's all-to-all from sequence shards to head shards spans the tensor-parallel ranks too, and strict
    # all-gathers weights where Megatron all-gathers activations.
    ranks = layout.sequence_ranks if strict else layout.context
    heads = 4 * tokens * shape.attention_width * shape.layers + tokens * ranks * shape.cache_bytes(ranks)
    gathered = 2 * (shape.dense + shape.shared) if strict else 4 * tokens * layout.tensor * shape.hidden * shape.layers
    each = _all_to_all(job, heads / shape.layers, ranks) + _all_to_all(job, gathered / shape.layers, layout.tensor)
    return routed + shape.layers * each


def reduction(job: Job, stage: Stage) -> float:
    """Times Megatron's reduction of FP32 gradients and its all-gather of BF16 weights, which run once per update."""
    gpus = job.learner_gpus // job.layout.pipeline
    sent = stage.dense * (1 - job.layout.tensor / gpus) + stage.experts * (1 - job.layout.expert / gpus)
    return 6 * sent / (job.cluster.gpu.link if gpus <= NODE else _OWN_NETWORK)
