"""The runs of `plan_check.py`, and what `nvfp4 plan` predicts for them."""

import dataclasses
import math
from statistics import median
from typing import NamedTuple

from qwen3 import make_config

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.planning.gpus import Cluster
from nvfp4_plugins.planning.job import CpuTimes, Job, Setting, Workload
from nvfp4_plugins.planning.memory import placements
from nvfp4_plugins.planning.shape import Shape
from nvfp4_plugins.planning.simulator import simulate

POLL = 0.1
"""verl's 2 seconds would round every rollout's time up."""


class Run(NamedTuple):
    layers: int
    sizes: dict
    """What differs from Qwen3-30B-A3B."""
    preset: str
    batch: int
    prompt: int
    response: int
    updates: int

    def job(self, cluster):
        lengths = {"prompt": self.prompt, "horizon": self.response, "median": self.response, "spread": 0}
        spec = ExecutionSpec.preset(self.preset, alignment="strict")
        return Job(
            Shape(make_config(self.layers, **self.sizes)),
            Cluster.parse(cluster),
            Workload(batch=self.batch, samples=8, **lengths),
            Setting(precision="nvfp4", spec=spec, updates=self.updates),
        )


def _smaller(experts, vocabulary, **more):
    return {"num_experts": experts, "vocab_size": vocabulary, **more}


_NARROW = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_attention_heads": 16}
# The CPU times are fitted to these two, and nothing is fitted to the others.
CALIBRATION = {
    "few-long": Run(4, _smaller(16, 16384), "default", batch=2, prompt=4, response=640, updates=2),
    "many-short": Run(1, _smaller(32, 16384), "default", batch=32, prompt=4, response=256, updates=2),
}
HELD_OUT = {
    "wide": Run(1, {}, "miles", batch=16, prompt=64, response=512, updates=4),
    "deep": Run(12, _smaller(16, 16384), "default", batch=8, prompt=4, response=1024, updates=2),
    "long-prompts": Run(3, _smaller(32, 32768), "minite", batch=12, prompt=2047, response=128, updates=3),
    "narrow": Run(7, _smaller(32, 32768, **_NARROW), "w4a16", batch=24, prompt=256, response=384, updates=1),
}


def predict(job, cpu):
    outcome = simulate(dataclasses.replace(job, cpu=cpu), placements(job)[0])
    rollout = outcome.step - outcome.learning - outcome.syncing
    return {"step": outcome.step, "rollout": rollout, "learning": outcome.learning, "rest": outcome.syncing}


def measured(steps):
    """The medians of verl's own timers."""
    rows = []
    for step in steps:
        whole, rollout, learning = (step[f"timing_s/{name}"] for name in ("step", "gen", "update_actor"))
        rows.append({"step": whole, "rollout": rollout, "learning": learning, "rest": whole - rollout - learning})
    return {stage: median(row[stage] for row in rows) for stage in rows[0]}


def calibrate(runs):
    """The CPU times that best give these (job, measured stages). Each is moved in turn while that helps."""

    def error(cpu):
        pairs = [(predict(job, cpu), times) for job, times in runs]
        return sum(math.log(ours[stage] / times[stage]) ** 2 for ours, times in pairs for stage in times)

    cpu = CpuTimes(poll=POLL)
    for factor in (2,) * 2 + (1.3,) * 5 + (1.1,) * 5 + (1.02,) * 5:
        for name in ("iteration", "token", "layer", "sequence", "step"):
            values = (getattr(cpu, name) * change for change in (1, factor, 1 / factor))
            cpu = min((dataclasses.replace(cpu, **{name: value}) for value in values), key=error)
    return cpu
