"""Seconds of each kind of work, from the model's shape and the GPU's peak rates.

The constants are fitted to the tables in docs/performance.md, which tests/core/test_plan_costs.py repeats.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from .gpus import NETWORK, NODE, PCIE
from .job import WEIGHT_BYTES, Job
from .memory import kept_attention

Numbers = Any
"""A number, or an array of them."""

# A kernel's time, divided by its time at the GPU's peak rate.
_SLOWER_READ = {"bf16": 0.97, "mxfp8": 1.43, "nvfp4": 1.43}
_SLOWER_CACHE = {"bf16": 1.05, "int8": 1.05}
_SLOWER_MULTIPLY = 1.41
_SLOWER_STRICT_ATTENTION, _SLOWER_FLASH_ATTENTION = 1.43, 1.35
# Attention's backward pass over its forward pass.
_ATTENTION_BACKWARD = 2.5
# Trained routers repeat themselves: n tokens reach as many experts as n^0.83 uniformly routed ones.
_SKEW = 0.83
# The fixed time of a layer's small kernels, and of one collective.
_EXPERT_LAUNCHES, _OTHER_LAUNCHES, _COLLECTIVE = 19e-6, 28e-6, 10e-6
# Bytes moved outside the matmuls, per value of the activations that each part works on.
_ROUTED_BYTES, _LAYER_BYTES, _SAMPLED_LOGIT_BYTES, _TRAINED_LOGIT_BYTES = 11, 11, 45, 10
# The same, for what the learner adds: in any layer, in layers that are not strict, and in transformers' own experts.
_TRAINED_BYTES, _UNFUSED_BYTES, _STOCK_ROUTED_BYTES = 55, 370, 175
# Bytes moved per parameter: to quantize it, by FSDP in a pass (on every rank, and on its owner), and by AdamW.
_QUANTIZE_BYTES, _GATHERED_BYTES, _OWNED_BYTES, _OPTIMIZER_BYTES = 2.8, 24, 30, 92
_SYNC_RATE = 40e9
# The CPU time of a request, as a multiple of a token's, and that of a pass and an update, as multiples of a layer's.
_REQUEST_TOKENS, _PASS_LAYERS, _UPDATE_LAYERS = 220, 2, 4
_PREFILL_CHUNK = 8192


class Costs:
    """Estimates for one job. Every method returns seconds, and `ranks` is a sampler's tensor parallel size."""

    def __init__(self, job: Job) -> None:
        self._job, self._shape, self._gpu, self._setting = job, job.shape, job.cluster.gpu, job.setting
        self._share = job.quantized_share

    def _multiply(self, read: Numbers, multiplied: Numbers, precision: str, forward: bool = True) -> Numbers:
        """`read` counts the weights that are loaded, and `multiplied` their products with tokens."""
        spec, rate = self._setting.spec, self._gpu.flops
        if forward and self._gpu.narrow_cores and spec and spec.may_run_natively:
            rate *= {"bf16": 1, "mxfp8": 2, "nvfp4": 4}[precision]
        reading = _SLOWER_READ[precision] * read * WEIGHT_BYTES[precision] / self._gpu.bandwidth
        return np.hypot(reading, _SLOWER_MULTIPLY * 2 * multiplied / rate)

    def expert_layer(self, tokens: Numbers, active: Numbers, precision: str, ranks: int = 1, **how: bool) -> Numbers:
        """One layer's routed experts, of which `active` receive tokens."""
        shape, rows = self._shape, tokens * self._shape.top_k
        multiply = self._multiply(active * shape.expert, rows * shape.expert, precision, **how)
        return _EXPERT_LAUNCHES + (multiply + rows * shape.hidden * _ROUTED_BYTES / self._gpu.bandwidth) / ranks

    def _layers(self, tokens: Numbers, ranks: int = 1, **how: bool) -> Numbers:
        """One pass through every layer, without attention."""
        shape, setting = self._shape, self._setting
        active = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** (tokens**_SKEW))
        seconds = self._multiply(shape.dense, tokens * shape.dense, "bf16") / ranks
        for precision, share in ((setting.precision, self._share), ("bf16", 1 - self._share)):
            routed = len(shape.expert_layers) * self.expert_layer(tokens, active, precision, ranks, **how)
            kind = precision if setting.quantize_shared else "bf16"
            seconds += share * (routed + self._multiply(shape.shared, tokens * shape.shared, kind, **how) / ranks)
        moved = tokens * (shape.hidden + shape.attention_width / ranks) * _LAYER_BYTES
        seconds += shape.layers * (_OTHER_LAUNCHES + moved / self._gpu.bandwidth)
        if ranks > 1:
            # The plugin exchanges each expert's output unsummed, and strict gathers after each linear.
            rows, collectives = 1 + (shape.top_k if setting.spec else 1), 4 if setting.strict else 2
            sent = 4 * (1 - 1 / ranks) * tokens * rows * shape.hidden
            seconds += shape.layers * (collectives * _COLLECTIVE + sent / self._gpu.link)
        return seconds

    def _attention(self, pairs: float) -> float:
        """Attention's forward pass in all layers, for that many pairs of a query and a key."""
        slower = _SLOWER_STRICT_ATTENTION if self._setting.strict else _SLOWER_FLASH_ATTENTION
        return slower * 4 * pairs * self._shape.attention_width * self._shape.attention_layers / self._gpu.flops

    def decode(self, batch: Numbers, cached: Numbers, ranks: int = 1) -> Numbers:
        """One decode step of a sampler whose sequences have `cached` tokens in all. GPU and CPU time overlap."""
        shape, cpu, kv_cache = self._shape, self._job.cpu, self._setting.kv_cache
        fixed = batch * shape.sequence_bytes(ranks, self._setting.strict, kv_cache)
        moved = _SLOWER_CACHE[kv_cache] * (cached * shape.cache_bytes(ranks, kv_cache) + fixed)
        moved = moved + batch * shape.vocabulary * _SAMPLED_LOGIT_BYTES
        head = self._multiply(shape.head, batch * shape.head, "bf16") / ranks
        gpu = self._layers(batch, ranks) + head + moved / self._gpu.bandwidth
        return np.maximum(gpu, cpu.iteration + cpu.token * batch)

    def prefill(self, context: float, ranks: int = 1) -> float:
        """One sequence's share of the prefill of a large batch."""
        return context * self._layers(_PREFILL_CHUNK, ranks) / _PREFILL_CHUNK + self._attention(context**2 / 2) / ranks

    @property
    def request(self) -> float:
        """The CPU time to admit and finish one request."""
        return _REQUEST_TOKENS * self._job.cpu.token

    def learner_pass(self, tokens: float, pairs: float, backward: bool = True) -> float:
        """The model's kernels in one pass over `tokens`. The backward pass recomputes each layer."""
        shape, spec = self._shape, self._setting.spec
        head = self._multiply(shape.head, tokens * shape.head, "bf16")
        routed = tokens * shape.top_k * len(shape.expert_layers)
        weights = shape.expert * shape.experts * len(shape.expert_layers) * self._share
        widths = tokens * shape.layers * (shape.hidden + shape.attention_width)
        moved = widths * (_TRAINED_BYTES + _UNFUSED_BYTES * (not self._setting.strict))
        moved += routed * shape.hidden * _STOCK_ROUTED_BYTES * (spec is None)
        moved += tokens * shape.vocabulary * _TRAINED_LOGIT_BYTES
        forward = self._layers(tokens) + self._attention(pairs) + weights * _QUANTIZE_BYTES / self._gpu.bandwidth
        if not backward:
            return forward + head + moved / 4 / self._gpu.bandwidth
        if spec and spec.backward == "dequantized":
            moved += _QUANTIZE_BYTES * (weights + routed * self._share * shape.inner)
        recomputed = forward - self._attention(pairs) * kept_attention(self._job, tokens)
        gradients = 2 * self._layers(tokens, forward=False) + _ATTENTION_BACKWARD * self._attention(pairs)
        return forward + recomputed + gradients + 3 * head + moved / self._gpu.bandwidth

    def _sharded_passes(self, lengths: np.ndarray, pass_tokens: int, backward: bool) -> float:
        """A mini-batch under FSDP. The GPU's work, the collectives and the CPU's launches overlap."""
        shape, gpus, cpu = self._shape, self._job.learner_gpus, self._job.cpu
        busy = min(gpus, len(lengths))
        tokens, pairs = lengths.sum() / busy, (lengths**2).sum() / 2 / busy
        passes, part = math.ceil(tokens / pass_tokens), 1 if backward else 1 / 4
        casts = part * shape.parameters * (_GATHERED_BYTES + _OWNED_BYTES / gpus) / self._gpu.bandwidth
        link = self._gpu.link if gpus <= NODE else min(self._gpu.link, NETWORK)
        collectives = part * 8 * shape.parameters * (1 - 1 / gpus) / link
        launches = part * cpu.layer * (shape.layers + _PASS_LAYERS)
        each = max(self.learner_pass(tokens / passes, pairs / passes, backward) + casts, collectives, launches)
        return passes * each + cpu.sequence * len(lengths) / busy * (1 if backward else 1 / 2)

    def update(self, lengths: np.ndarray, pass_tokens: int, offload: bool) -> float:
        """One optimizer step on sequences of these whole lengths, with their share of the forward passes."""
        job, setting = self._job, self._setting
        owned = self._shape.parameters / job.learner_gpus
        seconds = owned * _OPTIMIZER_BYTES / self._gpu.bandwidth + _UPDATE_LAYERS * job.cpu.layer
        seconds += self._sharded_passes(lengths, pass_tokens, True)
        if setting.off_policy or not setting.strict:
            seconds += self._sharded_passes(lengths, pass_tokens, False)
        if setting.spec and setting.can_smooth and setting.ratio == "auto":
            # Each update but the first takes two passes with unquantized experts.
            plain = dataclasses.replace(setting, precision="bf16", spec=setting.spec.unquantized())
            one_pass = Costs(dataclasses.replace(job, setting=plain))._sharded_passes(lengths, pass_tokens, False)
            seconds += 2 * (1 - 1 / setting.updates) * one_pass
        if setting.sampler_gpus:  # it scores with the step's first weights, which it keeps in CPU memory
            seconds += 4 * owned / PCIE * (3 - 2 / setting.updates)
        if offload:  # in and out again, for each call of the learner
            seconds += 24 * owned / PCIE / (1 if setting.sampler_gpus else setting.updates)
        return seconds

    def sync(self) -> float:
        """One weight sync, plus the rest of a step's fixed time. Stock verl sends FP32 weights."""
        sent = self._job.weight_bytes if self._setting.spec else 4 * self._shape.parameters
        return self._job.cpu.step + sent / _SYNC_RATE
