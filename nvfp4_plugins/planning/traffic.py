"""Seconds of the collectives of learners and samplers, from the links' data sheets. None of them has been timed."""

import math

from ..ranks import exchange_pays, pass_a_sum
from .gpus import NETWORK, NODE
from .job import WEIGHT_BYTES, Job
from .samplers import Numbers, Sampler
from .stages import Stage

COLLECTIVE = 10e-6
"""The fixed time of one collective inside a node."""
_OWN_NETWORK = NETWORK / NODE


def _all_to_all(job: Job, sent: Numbers, ranks: int) -> Numbers:
    """Each of `ranks` neighbouring GPUs divides `sent` bytes among them all."""
    if ranks == 1:
        return 0.0
    return COLLECTIVE + sent * max((1 - 1 / ranks) / job.cluster.gpu.link, (1 - NODE / ranks) / _OWN_NETWORK)


def ring_rate(job: Job, ranks: int) -> float:
    """Bytes per second of an all-gather or a reduction, which use the network links of all a node's GPUs."""
    return job.cluster.gpu.link if ranks <= NODE else min(job.cluster.gpu.link, NETWORK)


def _rings(job: Job, count: int, sent: Numbers, ranks: int) -> Numbers:
    return 0.0 if ranks == 1 else count * COLLECTIVE * math.ceil(ranks / NODE) + sent / ring_rate(job, ranks)


def exchange_bytes(job: Job, ranks: int, in_graph: bool) -> float:
    """The bytes that cross the `ranks` of a data-parallel sampler for one token, as a mean over the expert layers."""
    shape, spec = job.shape, job.setting.spec
    output = 2 * shape.hidden
    if spec is None:  # vLLM's default all-gathers the tokens, and reduce-scatters their sums
        return (ranks - 1) * 2 * output
    codes = job.quantized_share * (spec.activation_scale == "row")
    token = 4 * shape.top_k + codes * (WEIGHT_BYTES[job.setting.precision] * shape.hidden + 4) + (1 - codes) * output
    if pass_a_sum(ranks):  # the running sum goes one way in FP32, and half of the results come back
        return token + 2.5 * output
    if in_graph:
        return (ranks - 1) * (token + shape.top_k * output)
    missed = math.comb(shape.experts - shape.experts // ranks, shape.top_k) / math.comb(shape.experts, shape.top_k)
    return (ranks - 1) * ((1 - missed) * token + shape.top_k / ranks * output)


def waits_for_sizes(job: Job, sampler: Sampler, tokens: Numbers, in_graph: bool) -> bool:
    """Whether a step takes the plugin's sparse exchange. With a single group, only a large prefill does."""
    if in_graph or not job.setting.spec:
        return False
    return sampler.data > 1 or exchange_pays(tokens * job.shape.top_k * job.shape.hidden, sampler.tensor)


def sampler_collectives(job: Job, sampler: Sampler, tokens: Numbers, in_graph: bool) -> Numbers:
    """Times the collectives of one step, in which the busiest data-parallel group has `tokens`."""
    shape, setting, (tensor, data) = job.shape, job.setting, sampler
    # Strict all-gathers after each linear, where stock all-reduces twice in a layer.
    count, reduced = 4 if setting.strict else 2, 4 * (1 - 1 / tensor) * tokens * shape.hidden
    sparse = waits_for_sizes(job, sampler, tokens, in_graph)
    if data == 1 and pass_a_sum(tensor) and setting.spec:
        running_sum = (4 + 2) * tokens * shape.hidden  # it goes in FP32, and only then returns in BF16
        return shape.layers * _rings(job, count + 1, reduced + running_sum, tensor)
    if data == 1 and not sparse:  # the plugin all-reduces each expert's output separately
        return shape.layers * _rings(job, count, reduced * (1 + (shape.top_k if setting.spec else 1)), tensor)
    # A group's ranks each exchange a share of its tokens, and then all-gather the results.
    ranks = sampler.gpus
    sent = -(-tokens // tensor) * exchange_bytes(job, ranks, in_graph)
    if pass_a_sum(ranks) and setting.spec:
        # The ranks take turns with the running sum, so each also waits while the other sends its share of that.
        others_share = (4 + 2 / 2) * tokens * shape.hidden
        exchange = _rings(job, 3 + sparse, sent + others_share, ranks)
    elif sparse:  # three all-to-alls: the sizes, the tokens and the outputs
        exchange = 2 * COLLECTIVE + _all_to_all(job, sent / (1 - 1 / ranks), ranks)
    else:
        exchange = _rings(job, 2, sent, ranks)
    return shape.layers * _rings(job, count, 1.5 * reduced, tensor) + len(shape.expert_layers) * exchange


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
