"""What is planned: the work of a step, and one way to run it."""

import dataclasses
import math
from typing import TYPE_CHECKING

from ..spec import ExecutionSpec
from .gpus import Cluster
from .layouts import LEARNERS, Layout

if TYPE_CHECKING:
    from .shape import Shape

WEIGHT_BYTES = {"bf16": 2.0, "fp8": 1.0, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}
STOCK = ("bf16", "fp8")
"""verl without the plugin. With `fp8` the sampler alone is quantized, in all its linears."""
HEADROOM = {"fsdp2": 0.05, "megatron": 0.1}
"""The share of a GPU's memory that stays free. Only FSDP2's memory has been compared with runs."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """The prompts and responses of one step. Lengths are in tokens, and `horizon` is the longest response."""

    batch: int = 512
    """Prompts per step. A step ends with a weight sync."""
    samples: int = 8
    prompt: int = 512
    horizon: int = 8192
    median: int = 2048
    spread: float = 0.7
    """The standard deviation of a response length's logarithm."""
    seed: int = 0

    @property
    def sequences(self) -> int:
        return self.batch * self.samples

    def batch_unit(self, replicas: int, updates: int) -> int:
        """Returns the number that the batch must be a multiple of, so that each update splits evenly over the ranks."""
        return updates * replicas // math.gcd(replicas, self.samples)

    @property
    def longest(self) -> int:
        return self.prompt + self.horizon


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """One choice of arithmetic and schedule."""

    precision: str = "bf16"
    spec: ExecutionSpec | None = None
    """None means verl without the plugin. For MXFP8 the spec gives the backward mode and the BF16 layers."""
    quantize_shared: bool = False
    off_policy: int = 0
    """The most steps by which a token's weights may lag. 0 is synchronous."""
    sampler_gpus: int = 0
    """The GPUs that only sample. With 0, both sides take turns on all GPUs."""
    updates: int = 4
    """Optimizer steps between two weight syncs."""
    ratio: str = "own"
    """The trainer's option of that name: `own`, or `auto`."""

    @property
    def mode(self) -> str:
        return "separate_async" if self.sampler_gpus else "colocate_async" if self.off_policy else "sync"

    @property
    def ahead(self) -> int:
        """The number of batches sampled ahead: half of `off_policy`, which leaves the rest for long responses."""
        return -(-self.off_policy // 2)

    @property
    def strict(self) -> bool:
        return self.spec is not None and self.spec.alignment == "strict"

    @property
    def kv_cache(self) -> str:
        """The format of the sampler's KV cache."""
        return self.spec.kv_cache if self.spec else "bf16"

    @property
    def can_smooth(self) -> bool:
        """Whether `ratio=auto` runs extra forward passes to smooth PPO's ratio. The separate trainer never does."""
        w4a4 = self.precision == "nvfp4" and self.spec is not None and self.spec.activation_scale != "none"
        return w4a4 and self.updates > 1 and not self.sampler_gpus

    @property
    def runnable(self) -> bool:
        """Whether the setting can be run. Neither verl nor the plugin supports MXFP8 or quantized shared experts."""
        return self.precision != "mxfp8" and not self.quantize_shared

    @property
    def baseline(self) -> bool:
        """Whether this is stock FP8, which is shown only for comparison because no report measures its mismatch."""
        return self.precision == "fp8"

    @property
    def candidate(self) -> bool:
        """Whether it may be recommended."""
        return self.runnable and not self.baseline


@dataclasses.dataclass(frozen=True, kw_only=True)
class CpuTimes:
    """Seconds that verl and vLLM spend on the CPU. All but the last are from `benchmarks/plan_check.py`."""

    iteration: float = 1.819e-3
    """Per decoding iteration."""
    token: float = 22.2e-6
    """Per sampled token."""
    layer: float = 11.41e-3
    """To launch one layer's forward and backward pass."""
    sequence: float = 2.450e-3
    """Per sequence that the learner processes."""
    step: float = 0.250
    """Per step, for all remaining overhead."""
    poll: float = 2.0
    """The interval at which verl polls for finished rollouts."""


@dataclasses.dataclass(frozen=True)
class Job:
    """A model, a cluster, a workload and the setting to run it with."""

    shape: "Shape"
    cluster: Cluster
    work: Workload
    setting: Setting
    cpu: CpuTimes = dataclasses.field(default_factory=CpuTimes)
    layout: Layout = dataclasses.field(default_factory=Layout)
    learners: tuple[str, ...] = LEARNERS
    """The learners from which a layout may be chosen."""
    headroom: float | None = None

    @property
    def usable_memory(self) -> float:
        """A GPU's memory without the headroom."""
        return self.cluster.gpu.memory * (
            1 - (HEADROOM[self.layout.learner] if self.headroom is None else self.headroom)
        )

    @property
    def replicas(self) -> int:
        """The learner's data parallel size."""
        return self.layout.replicas(self.learner_gpus)

    @property
    def sampler_gpus(self) -> int:
        return self.setting.sampler_gpus or self.cluster.gpus

    @property
    def learner_gpus(self) -> int:
        return self.cluster.gpus - self.setting.sampler_gpus

    @property
    def quantized_share(self) -> float:
        """The share of the expert layers that are quantized."""
        return self.shape.quantized_layers(self.setting.spec) / len(self.shape.expert_layers)

    @property
    def weight_bytes(self) -> float:
        """The size of one sampler's weights, summed over its ranks."""
        shape, setting = self.shape, self.setting
        if setting.baseline:  # the embedding and the LM head stay in BF16
            return shape.parameters + shape.embeddings
        saved = (2 - WEIGHT_BYTES[setting.precision]) * self.quantized_share
        if setting.precision == "nvfp4" and setting.spec:
            size: float = shape.sampler_bytes(setting.spec)
        else:
            size = 2 * shape.parameters - saved * shape.expert * shape.experts * len(shape.expert_layers)
        return size - saved * shape.shared * setting.quantize_shared

    @property
    def routed_bytes(self) -> float:
        """The part of `weight_bytes` that the routed experts take."""
        shape, setting = self.shape, self.setting
        routed = shape.expert * shape.experts * len(shape.expert_layers)
        return routed * (1 if setting.baseline else 2 - (2 - WEIGHT_BYTES[setting.precision]) * self.quantized_share)
