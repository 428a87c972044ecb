"""What is planned: the work of a step, and one way to run it."""

import dataclasses
import math
from typing import TYPE_CHECKING

from ..spec import ExecutionSpec
from .cards import Cluster

if TYPE_CHECKING:
    from .shape import Shape

WEIGHT_BYTES = {"bf16": 2.0, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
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

    def batch_unit(self, cards: int, updates: int) -> int:
        """What the batch must be a multiple of: verl gives each learner card as many of an update's sequences."""
        return updates * cards // math.gcd(cards, self.samples)

    @property
    def longest(self) -> int:
        return self.prompt + self.horizon


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    precision: str = "bf16"
    spec: ExecutionSpec | None = None
    """None is BF16 without the plugin. For MXFP8 it gives the backward mode and the BF16 layers."""
    quantize_shared: bool = False
    off_policy: int = 0
    """The most steps by which a token's weights may lag. 0 is synchronous."""
    sampler_cards: int = 0
    """The cards that only sample. With 0, both sides take turns on all cards."""
    updates: int = 4
    """Optimizer steps between two weight syncs."""
    ratio: str = "own"
    """The trainer's option of that name: `own`, or `auto`."""

    @property
    def mode(self) -> str:
        return "separate_async" if self.sampler_cards else "colocate_async" if self.off_policy else "sync"

    @property
    def ahead(self) -> int:
        """Batches that are sampled ahead. Half the limit, which leaves the other half to the longest responses."""
        return -(-self.off_policy // 2)

    @property
    def strict(self) -> bool:
        return self.spec is not None and self.spec.alignment == "strict"

    @property
    def can_smooth(self) -> bool:
        """Whether `ratio=auto` takes PPO's ratio from passes of its own, which the separate trainer does not have."""
        w4a4 = self.precision == "nvfp4" and self.spec is not None and self.spec.activation_scale != "none"
        return w4a4 and self.updates > 1 and not self.sampler_cards

    @property
    def runnable(self) -> bool:
        """Neither verl nor the plugin has MXFP8, or quantizes shared experts."""
        return self.precision != "mxfp8" and not self.quantize_shared


@dataclasses.dataclass(frozen=True, kw_only=True)
class Host:
    """Seconds that verl and vLLM spend on the CPU. All but the last are from `benchmarks/plan_check.py`."""

    iteration: float = 1.923e-3
    """Per decoding iteration."""
    token: float = 25.7e-6
    """Per sampled token."""
    layer: float = 11.19e-3
    """To launch one layer's forward and backward pass."""
    sequence: float = 2.804e-3
    """Per sequence that the learner takes."""
    step: float = 0.2115
    """Per step, for the rest."""
    poll: float = 2.0
    """How often verl looks for finished rollouts."""


@dataclasses.dataclass(frozen=True)
class Job:
    shape: "Shape"
    cluster: Cluster
    work: Workload
    setting: Setting
    host: Host = dataclasses.field(default_factory=Host)

    @property
    def sampler_cards(self) -> int:
        return self.setting.sampler_cards or self.cluster.cards

    @property
    def learner_cards(self) -> int:
        return self.cluster.cards - self.setting.sampler_cards

    @property
    def quantized_share(self) -> float:
        """Of the expert layers."""
        return self.shape.quantized_layers(self.setting.spec) / len(self.shape.expert_layers)

    @property
    def weight_bytes(self) -> float:
        """What one sampler holds, on all of its ranks together."""
        shape, setting = self.shape, self.setting
        saved = (2 - WEIGHT_BYTES[setting.precision]) * self.quantized_share
        if setting.precision == "nvfp4" and setting.spec:
            size: float = shape.sampler_bytes(setting.spec)
        else:
            size = 2 * shape.parameters - saved * shape.expert * shape.experts * len(shape.expert_layers)
        return size - saved * shape.shared * setting.quantize_shared
