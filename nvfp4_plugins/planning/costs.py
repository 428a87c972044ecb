"""Estimates the time of each kind of work, from the model's shape and the GPU's peak rates.

The constants are fitted to the tables in docs/performance.md, which tests/core/test_plan_costs.py reads.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from .gpus import PCIE
from .job import WEIGHT_BYTES, Job
from .memory import kept_attention
from .samplers import MAX_SEQUENCES, ONE_GPU, PREFILL_CHUNK, Numbers, Sampler, busiest
from .stages import stages
from .traffic import exchanges, reduction, ring_rate, sampler_collectives, waits_for_sizes

# A kernel's time, divided by its time at the GPU's peak rate.
_SLOWER_READ = {"bf16": 1.04, "fp8": 1.21, "mxfp8": 1.29, "nvfp4": 1.29}
_SLOWER_CACHE = {"bf16": 1.05, "int8": 1.05}
_SLOWER_MULTIPLY = 1.41
_SLOWER_STRICT_ATTENTION, _SLOWER_FLASH_ATTENTION = 1.43, 1.35
# The time of attention's backward pass, as a multiple of its forward pass.
_ATTENTION_BACKWARD = 2.5
# Trained routers are skewed: n tokens reach only as many experts as n^0.83 uniformly routed ones would.
_SKEW = 0.83
# The assumed standard deviation of an expert's load, as a share of the mean.
_POPULARITY = 0.5
# The fixed time of a layer's small kernels, and what the engine's own model and stock FP8's quantizers add to it.
_EXPERT_LAUNCHES, _OTHER_LAUNCHES, _UNFUSED_LAUNCHES, _FP8_LAUNCHES = 19e-6, 24e-6, 13e-6, 17e-6
# Bytes moved outside the matmuls, per value of the activations that each part works on.
_ROUTED_BYTES, _LAYER_BYTES, _SAMPLED_LOGIT_BYTES, _TRAINED_LOGIT_BYTES = 11, 11, 45, 10
# The extra bytes that stock FP8's quantizers move.
_FP8_BYTES = 10
# The extra bytes that the learner moves: in any layer, in layers that are not strict, and in transformers' own experts.
_TRAINED_BYTES, _UNFUSED_BYTES, _STOCK_ROUTED_BYTES = 55, 370, 175
# Bytes moved per parameter: to quantize it, by FSDP in a pass (on every rank, and on its owner), and by AdamW.
_QUANTIZE_BYTES, _GATHERED_BYTES, _OWNED_BYTES, _OPTIMIZER_BYTES = 2.8, 24, 30, 92
_SYNC_RATE = 40e9
# Parameters per second: that stock verl quantizes to FP8 in a sync, and that Adam updates on one GPU's CPU cores.
_FP8_RATE, _CPU_ADAM_RATE = 9.1e9, 0.5e9
# The CPU time of a request, as a multiple of a token's, and that of a pass and an update, as multiples of a layer's.
_REQUEST_TOKENS, _PASS_LAYERS, _UPDATE_LAYERS = 220, 2, 4
# The CPU time to launch a sampler's layer without a CUDA graph, from stock's prefill of one short prompt.
_EAGER_LAYER = 1.1e-3


class Costs:
    """Estimates for one job. Every method returns seconds."""

    def __init__(self, job: Job) -> None:
        self._job, self._shape, self._gpu, self._setting = job, job.shape, job.cluster.gpu, job.setting
        self._share, self._plain = job.quantized_share, "fp8" if job.setting.baseline else "bf16"
        self._decodes_in_graph = not job.shape.delta_nets  # which matters only to our data-parallel samplers

    def _multiply(self, read: Numbers, multiplied: Numbers, precision: str, forward: bool = True) -> Numbers:
        """Times a matmul that loads `read` weights and does `multiplied` multiply-adds."""
        spec, rate = self._setting.spec, self._gpu.flops
        if forward and self._gpu.narrow_cores and (spec.may_run_natively if spec else precision == "fp8"):
            rate *= {"bf16": 1, "fp8": 2, "mxfp8": 2, "nvfp4": 4}[precision]
        reading = _SLOWER_READ[precision] * read * WEIGHT_BYTES[precision] / self._gpu.bandwidth
        return np.hypot(reading, _SLOWER_MULTIPLY * 2 * multiplied / rate)

    def expert_layer(self, tokens: Numbers, active: Numbers, precision: str, **how: bool) -> Numbers:
        """Times one layer's routed experts, of which `active` receive tokens."""
        shape, rows = self._shape, tokens * self._shape.top_k
        multiply = self._multiply(active * shape.expert, rows * shape.expert, precision, **how)
        return _EXPERT_LAUNCHES + multiply + rows * shape.hidden * _ROUTED_BYTES / self._gpu.bandwidth

    def _reached(self, tokens: Numbers) -> Numbers:
        """The share of the experts that receive any of these tokens."""
        return 1 - (1 - self._shape.top_k / self._shape.experts) ** (tokens**_SKEW)

    def _routed(self, tokens: Numbers, active: Numbers, **how: bool) -> Numbers:
        """One GPU's routed experts in all layers."""
        kinds = (self._setting.precision, self._share), (self._plain, 1 - self._share)
        each = sum(share * self.expert_layer(tokens, active, precision, **how) for precision, share in kinds)
        return len(self._shape.expert_layers) * each

    def _dense(self, tokens: Numbers, ranks: int = 1, **how: bool) -> Numbers:
        """All layers without attention and the routed experts, on that many tensor-parallel ranks."""
        shape, setting = self._shape, self._setting
        seconds = self._multiply(shape.dense, tokens * shape.dense, self._plain)
        quantized = self._share * setting.quantize_shared
        for precision, share in ((setting.precision, quantized), (self._plain, 1 - quantized)):
            seconds += share * self._multiply(shape.shared, tokens * shape.shared, precision, **how)
        moved = tokens * (shape.hidden + shape.attention_width / ranks) * (_LAYER_BYTES + _FP8_BYTES * setting.baseline)
        launches = _OTHER_LAUNCHES + _UNFUSED_LAUNCHES * (not setting.strict) + _FP8_LAUNCHES * setting.baseline
        return seconds / ranks + shape.layers * (launches + moved / self._gpu.bandwidth)

    def _layers(self, tokens: float, **how: bool) -> float:
        """A learner's pass through every layer, without attention."""
        ranks = self._job.layout.expert
        active = self._shape.experts / ranks * self._reached(tokens * ranks)
        return self._dense(tokens, **how) + self._routed(tokens, active, **how)

    def _step(self, sampler: Sampler, tokens: Numbers, own: Numbers, in_graph: bool) -> Numbers:
        """A sampler's pass through every layer, without attention. Its busiest group has `own` of the `tokens`."""
        shape, ranks, reached = self._shape, sampler.gpus, self._reached(tokens)
        held, rows = shape.experts / ranks, tokens * shape.top_k / ranks
        active = held * reached
        if sampler.expert_parallel(self._job):
            active = busiest(active, active * (1 - reached), ranks, held)
            rows = busiest(rows, rows + (_POPULARITY * rows) ** 2 / held, ranks, rows * ranks)
        seconds = self._dense(own, sampler.tensor) + self._routed(rows / shape.top_k, active)
        return seconds + sampler_collectives(self._job, sampler, own, in_graph) + self._waiting(sampler, own, in_graph)

    def _waiting(self, sampler: Sampler, tokens: Numbers, in_graph: bool) -> float:
        """Outside a graph our exchange waits for the GPU in each layer, so the CPU's launches no longer overlap it."""
        return _EAGER_LAYER * self._shape.layers * waits_for_sizes(self._job, sampler, tokens, in_graph)

    def _attention(self, pairs: Numbers, width: int | None = None) -> Numbers:
        """Attention's forward pass in all layers, for that many pairs of a query and a key."""
        slower = _SLOWER_STRICT_ATTENTION if self._setting.strict else _SLOWER_FLASH_ATTENTION
        flops = 4 * pairs * (width or self._shape.attention_width) * self._shape.attention_layers
        return slower * flops / self._gpu.flops

    def decode(self, batch: Numbers, cached: Numbers, sampler: Sampler = ONE_GPU) -> Numbers:
        """One decode step of a sampler whose sequences have `cached` tokens in all. GPU and CPU time overlap."""
        shape, cpu, kv_cache, (ranks, groups) = self._shape, self._job.cpu, self._setting.kv_cache, sampler
        # Responses end at random, so the groups' batches differ.
        mean = batch / groups
        own = np.maximum(1, busiest(mean, mean * (1 - 1 / groups), groups, np.maximum(mean, MAX_SEQUENCES)))
        cached = cached * own / batch
        fixed = own * shape.sequence_bytes(ranks, self._setting.strict, kv_cache)
        read = _SLOWER_CACHE[kv_cache] * (cached * shape.cache_bytes(ranks, kv_cache) + fixed) / self._gpu.bandwidth
        attention = np.maximum(read, self._attention(cached, shape.decode_width) / ranks)
        head = self._multiply(shape.head, own * shape.head, "bf16") / ranks
        logits = own * shape.vocabulary * _SAMPLED_LOGIT_BYTES / self._gpu.bandwidth
        gpu = self._step(sampler, batch, own, self._decodes_in_graph) + attention + head + logits
        # One process of verl's server takes the tokens of all groups.
        return np.maximum(gpu, cpu.iteration + cpu.token * batch)

    def prefill(self, context: float, sampler: Sampler = ONE_GPU) -> float:
        """One sequence's share of the prefill of a large batch, which keeps all groups busy."""
        tokens = sampler.data * PREFILL_CHUNK
        layers = self._step(sampler, tokens, PREFILL_CHUNK, in_graph=False)
        return context * layers / tokens + self._attention(context**2 / 2) / sampler.gpus

    def interruption(self, context: float, sampler: Sampler) -> float:
        """What a decode step loses beyond `prefill` if one group admits a sequence, while the other groups wait."""
        ranks = sampler.tensor
        alone = self._dense(context, ranks) - self._dense(1, ranks) + self._attention(context**2 / 2) / ranks
        leaves_graph = self._decodes_in_graph and context >= MAX_SEQUENCES
        return alone * (1 - 1 / sampler.data) + self._waiting(sampler, context, in_graph=not leaves_graph)

    @property
    def request(self) -> float:
        """The CPU time to admit and finish one request."""
        return _REQUEST_TOKENS * self._job.cpu.token

    def learner_pass(self, tokens: float, pairs: float, backward: bool = True) -> float:
        """One GPU's kernels and exchanges in a pass of `tokens` through the whole model."""
        return self._body(tokens, pairs, backward) + self._head(tokens, backward)

    def _head(self, tokens: float, backward: bool) -> float:
        multiply = self._multiply(self._shape.head, tokens * self._shape.head, "bf16")
        logits = tokens * self._shape.vocabulary * _TRAINED_LOGIT_BYTES / self._gpu.bandwidth
        return 3 * multiply + logits if backward else multiply + logits / 4

    def _body(self, tokens: float, pairs: float, backward: bool) -> float:
        """Times the decoder layers in one pass. The backward pass includes recomputing each layer."""
        shape, spec, layout = self._shape, self._setting.spec, self._job.layout
        routed = tokens * shape.top_k * len(shape.expert_layers)
        weights = shape.expert * shape.experts * len(shape.expert_layers) * self._share / layout.expert
        widths = tokens * shape.layers * (shape.hidden + shape.attention_width)
        moved = widths * _TRAINED_BYTES
        if layout.megatron:  # assumes that Megatron's kernels are as well fused as ours, which stack the experts first
            moved += 8 * shape.expert * shape.experts * len(shape.expert_layers) / layout.expert * bool(spec)
        else:
            moved += widths * _UNFUSED_BYTES * (not self._setting.strict)
            moved += routed * shape.hidden * _STOCK_ROUTED_BYTES * (spec is None)
        attention, sent = self._attention(pairs), exchanges(self._job, tokens)
        forward = self._layers(tokens) + attention + weights * _QUANTIZE_BYTES / self._gpu.bandwidth
        if not backward:
            return forward + sent + moved / 4 / self._gpu.bandwidth
        if spec and spec.backward == "dequantized":
            moved += _QUANTIZE_BYTES * (weights + routed * self._share * shape.inner)
        recomputed = forward - attention * kept_attention(self._job, tokens)
        gradients = 2 * self._layers(tokens, forward=False) + _ATTENTION_BACKWARD * attention
        return forward + recomputed + gradients + 3 * sent + moved / self._gpu.bandwidth

    def _passes(self, lengths: np.ndarray, pass_tokens: int, backward: bool) -> float:
        """A mini-batch, in passes of at most `pass_tokens` on each GPU."""
        job, busy = self._job, min(self._job.replicas, len(lengths))
        sharing = busy * job.layout.sequence_ranks
        tokens, pairs = float(lengths.sum()) / sharing, float(lengths @ lengths) / 2 / sharing
        passes = math.ceil(tokens / pass_tokens)
        each = (self._stage_pass if job.layout.megatron else self._sharded_pass)(
            tokens / passes, pairs / passes, backward
        )
        cpu = job.cpu.sequence * len(lengths) / busy * (1 if backward else 1 / 2)
        return (passes + job.layout.pipeline - 1) * each + cpu

    def _sharded_pass(self, tokens: float, pairs: float, backward: bool) -> float:
        """Times one pass under FSDP, where the GPU's work, the weights' collectives and the CPU's launches overlap."""
        shape, gpus, part = self._shape, self._job.learner_gpus, 1 if backward else 1 / 4
        casts = part * shape.parameters * (_GATHERED_BYTES + _OWNED_BYTES / gpus) / self._gpu.bandwidth
        collectives = part * 8 * shape.parameters * (1 - 1 / gpus) / ring_rate(self._job, gpus)
        launches = part * self._job.cpu.layer * (shape.layers + _PASS_LAYERS)
        return max(self.learner_pass(tokens, pairs, backward) + casts, collectives, launches)

    def _stage_pass(self, tokens: float, pairs: float, backward: bool) -> float:
        """Times one pass through Megatron's slowest pipeline stage."""
        launches = self._job.cpu.layer * (1 if backward else 1 / 4)
        layer, head = self._body(tokens, pairs, backward) / self._shape.layers, self._head(tokens, backward)
        gpu = max(stage.layers * layer + head * (stage.under_way == 1) for stage in stages(self._job))
        return max(gpu, launches * (max(stage.layers for stage in stages(self._job)) + _PASS_LAYERS))

    def _optimizer(self) -> tuple[float, float, float]:
        """Returns the optimizer step's seconds, and one GPU's bytes of weights and of optimizer state."""
        job = self._job
        if not job.layout.megatron:
            owned = self._shape.parameters / job.learner_gpus
            return owned * _OPTIMIZER_BYTES / self._gpu.bandwidth, 4 * owned, 8 * owned
        stage, on_cpu = max(stages(job), key=lambda stage: stage.held), job.layout.cpu_optimizer
        each = 8 / PCIE + 1 / _CPU_ADAM_RATE if on_cpu else _OPTIMIZER_BYTES / self._gpu.bandwidth
        return reduction(job, stage) + stage.owned * each, 2 * stage.held, 12 * stage.owned * (not on_cpu)

    def update(self, lengths: np.ndarray, pass_tokens: int, offload: bool) -> float:
        """Times one optimizer step on sequences of these total lengths, including any extra scoring passes."""
        job, setting = self._job, self._setting
        if setting.baseline:
            return self._with(precision="bf16").update(lengths, pass_tokens, offload)
        seconds, weights, state = self._optimizer()
        seconds += _UPDATE_LAYERS * job.cpu.layer + self._passes(lengths, pass_tokens, True)
        if setting.off_policy or not setting.strict:
            seconds += self._passes(lengths, pass_tokens, False)
        if setting.spec and setting.can_smooth and setting.ratio == "auto":
            # Each update but the first takes two passes with unquantized experts.
            plain = self._with(precision="bf16", spec=setting.spec.unquantized())
            seconds += 2 * (1 - 1 / setting.updates) * plain._passes(lengths, pass_tokens, False)
        # a separate learner scores with the step's first weights, which it keeps in CPU memory
        if setting.sampler_gpus:
            seconds += weights / PCIE * (3 - 2 / setting.updates)
        if offload:  # the state moves to the GPU and back for each call of the learner
            seconds += 2 * (weights + state) / PCIE / (1 if setting.sampler_gpus else setting.updates)
        return seconds

    def _with(self, **changes: Any) -> "Costs":
        return Costs(dataclasses.replace(self._job, setting=dataclasses.replace(self._setting, **changes)))

    def sync(self, sampler: Sampler = ONE_GPU) -> float:
        """One weight sync, plus the rest of a step's fixed time. Stock verl sends FSDP's weights in FP32."""
        job, parameters = self._job, self._shape.parameters
        sent = job.weight_bytes if self._setting.spec else (2 if job.layout.megatron else 4) * parameters
        # The learner still all-gathers the experts that it does not send to the sampler rank on its GPU.
        kept = job.routed_bytes * (1 - 1 / sampler.gpus) * (bool(self._setting.spec) and not self._setting.sampler_gpus)
        seconds = (sent - kept) / _SYNC_RATE + kept / ring_rate(job, job.learner_gpus)
        return job.cpu.step + seconds + parameters / _FP8_RATE * self._setting.baseline
