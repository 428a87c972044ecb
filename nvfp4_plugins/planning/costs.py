"""Seconds of each kind of work, from the model's shape and the card's ceilings.

The constants are fitted to the tables in docs/performance.md, which tests/core/test_plan_costs.py repeats.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from .cards import NETWORK, NODE, PCIE
from .job import WEIGHT_BYTES, Job

Numbers = Any
"""A number, or an array of them."""

# A kernel's time over the time at the ceiling.
_SLOWER_READ = {"bf16": 0.97, "mxfp8": 1.43, "nvfp4": 1.43}
_SLOWER_MULTIPLY, _SLOWER_CACHE = 1.41, 1.05
_SLOWER_STRICT_ATTENTION, _SLOWER_FLASH_ATTENTION = 1.85, 1.35
# Trained routers repeat themselves: n tokens reach as many experts as n^0.83 uniformly routed ones.
_SKEW = 0.83
# The fixed time of a layer's small kernels, and of one collective.
_EXPERT_LAUNCHES, _OTHER_LAUNCHES, _COLLECTIVE = 19e-6, 28e-6, 10e-6
# Bytes moved outside the multiplications, per value of the activations that each part works on.
_ROUTED_BYTES, _LAYER_BYTES, _SAMPLED_LOGIT_BYTES, _TRAINED_LOGIT_BYTES = 11, 11, 45, 10
# The same, for what the learner adds: in any layer, in the hosts' own layers, and in transformers' own experts.
_TRAINED_BYTES, _UNFUSED_BYTES, _STOCK_ROUTED_BYTES = 105, 345, 175
# Bytes moved per parameter: to quantize it, by FSDP in a pass (on every rank, and on its owner), and by AdamW.
_QUANTIZE_BYTES, _GATHERED_BYTES, _OWNED_BYTES, _OPTIMIZER_BYTES = 4, 24, 30, 92
_SYNC_RATE = 40e9
# The host's work for a request, in tokens, and for a pass and an update, in layers.
_REQUEST_TOKENS, _PASS_LAYERS, _UPDATE_LAYERS = 220, 2, 4
_PREFILL_CHUNK = 8192


class Costs:
    def __init__(self, job: Job) -> None:
        self._job, self._shape, self._card, self._setting = job, job.shape, job.cluster.card, job.setting
        self._share = job.quantized_share

    def _multiply(self, read: Numbers, multiplied: Numbers, precision: str, forward: bool = True) -> Numbers:
        """`read` counts the weights that are loaded, and `multiplied` their products with tokens."""
        spec, rate = self._setting.spec, self._card.flops
        if forward and self._card.narrow_cores and spec and spec.may_run_natively:
            rate *= {"bf16": 1, "mxfp8": 2, "nvfp4": 4}[precision]
        reading = _SLOWER_READ[precision] * read * WEIGHT_BYTES[precision] / self._card.bandwidth
        return np.hypot(reading, _SLOWER_MULTIPLY * 2 * multiplied / rate)

    def expert_layer(self, tokens: Numbers, active: Numbers, precision: str, ranks: int = 1, **how: bool) -> Numbers:
        shape, rows = self._shape, tokens * self._shape.top_k
        multiply = self._multiply(active * shape.expert, rows * shape.expert, precision, **how)
        return _EXPERT_LAUNCHES + (multiply + rows * shape.hidden * _ROUTED_BYTES / self._card.bandwidth) / ranks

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
        seconds += shape.layers * (_OTHER_LAUNCHES + moved / self._card.bandwidth)
        if ranks > 1:
            # The plugin exchanges each expert's output unsummed, and strict gathers after each linear.
            rows, collectives = 1 + (shape.top_k if setting.spec else 1), 4 if setting.strict else 2
            sent = 4 * (1 - 1 / ranks) * tokens * rows * shape.hidden
            seconds += shape.layers * (collectives * _COLLECTIVE + sent / self._card.link)
        return seconds

    def _attention(self, pairs: float) -> float:
        """Of that many pairs of a query and a key."""
        slower = _SLOWER_STRICT_ATTENTION if self._setting.strict else _SLOWER_FLASH_ATTENTION
        return slower * 4 * pairs * self._shape.attention_width * self._shape.attention_layers / self._card.flops

    def decode(self, batch: Numbers, cached: Numbers, ranks: int = 1) -> Numbers:
        """One iteration of one sampler, whose sequences have `cached` tokens together. Card and host overlap."""
        shape, host = self._shape, self._job.host
        moved = _SLOWER_CACHE * cached * shape.cache_bytes(ranks) + batch * shape.vocabulary * _SAMPLED_LOGIT_BYTES
        head = self._multiply(shape.head, batch * shape.head, "bf16") / ranks
        card = self._layers(batch, ranks) + head + moved / self._card.bandwidth
        return np.maximum(card, host.iteration + host.token * batch)

    def prefill(self, context: float, ranks: int = 1) -> float:
        """Of one sequence among many."""
        return context * self._layers(_PREFILL_CHUNK, ranks) / _PREFILL_CHUNK + self._attention(context**2 / 2) / ranks

    @property
    def request(self) -> float:
        return _REQUEST_TOKENS * self._job.host.token

    def learner_pass(self, tokens: float, pairs: float, backward: bool = True) -> float:
        """The model's own kernels. The backward pass recomputes each layer."""
        shape, spec = self._shape, self._setting.spec
        head = self._multiply(shape.head, tokens * shape.head, "bf16")
        routed = tokens * shape.top_k * len(shape.expert_layers)
        weights = shape.expert * shape.experts * len(shape.expert_layers) * self._share
        widths = tokens * shape.layers * (shape.hidden + shape.attention_width)
        moved = widths * (_TRAINED_BYTES + _UNFUSED_BYTES * (not self._setting.strict))
        moved += routed * shape.hidden * _STOCK_ROUTED_BYTES * (spec is None)
        moved += tokens * shape.vocabulary * _TRAINED_LOGIT_BYTES
        forward = self._layers(tokens) + self._attention(pairs) + weights * _QUANTIZE_BYTES / self._card.bandwidth
        if not backward:
            return forward + head + moved / 4 / self._card.bandwidth
        if spec and spec.backward == "dequantized":
            moved += _QUANTIZE_BYTES * (weights + routed * self._share * shape.inner)
        gradients = 2 * self._layers(tokens, forward=False) + 2.5 * self._attention(pairs)
        return 2 * forward + gradients + 3 * head + moved / self._card.bandwidth

    def _sharded_passes(self, lengths: np.ndarray, pass_tokens: int, backward: bool) -> float:
        """A mini-batch under FSDP. The card's work, the collectives and the host's launches overlap."""
        shape, cards, host = self._shape, self._job.learner_cards, self._job.host
        busy = min(cards, len(lengths))
        tokens, pairs = lengths.sum() / busy, (lengths**2).sum() / 2 / busy
        passes, part = math.ceil(tokens / pass_tokens), 1 if backward else 1 / 4
        casts = part * shape.parameters * (_GATHERED_BYTES + _OWNED_BYTES / cards) / self._card.bandwidth
        link = self._card.link if cards <= NODE else min(self._card.link, NETWORK)
        collectives = part * 8 * shape.parameters * (1 - 1 / cards) / link
        launches = part * host.layer * (shape.layers + _PASS_LAYERS)
        each = max(self.learner_pass(tokens / passes, pairs / passes, backward) + casts, collectives, launches)
        return passes * each + host.sequence * len(lengths) / busy * (1 if backward else 1 / 2)

    def update(self, lengths: np.ndarray, pass_tokens: int, offload: bool) -> float:
        """One optimizer step on sequences of these whole lengths, with their share of the forward passes."""
        job, setting = self._job, self._setting
        owned = self._shape.parameters / job.learner_cards
        seconds = owned * _OPTIMIZER_BYTES / self._card.bandwidth + _UPDATE_LAYERS * job.host.layer
        seconds += self._sharded_passes(lengths, pass_tokens, True)
        if setting.off_policy or not setting.strict:
            seconds += self._sharded_passes(lengths, pass_tokens, False)
        if setting.spec and setting.can_smooth and setting.ratio == "auto":
            # Each update but the first takes two passes with unquantized experts.
            plain = dataclasses.replace(setting, precision="bf16", spec=setting.spec.unquantized())
            one_pass = Costs(dataclasses.replace(job, setting=plain))._sharded_passes(lengths, pass_tokens, False)
            seconds += 2 * (1 - 1 / setting.updates) * one_pass
        if setting.sampler_cards:  # it scores with the step's first weights, which it keeps on the host
            seconds += 4 * owned / PCIE * (3 - 2 / setting.updates)
        if offload:  # in and out again, for each call of the learner
            seconds += 24 * owned / PCIE / (1 if setting.sampler_cards else setting.updates)
        return seconds

    def sync(self) -> float:
        """With the rest of a step's fixed time. Stock verl sends FP32."""
        sent = self._job.weight_bytes if self._setting.spec else 4 * self._shape.parameters
        return self._job.host.step + sent / _SYNC_RATE
