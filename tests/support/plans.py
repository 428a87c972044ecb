"""Jobs for the tests of `nvfp4 plan`."""

import functools

from releases import learners_config
from tiny import QWEN3_30B_WIDTHS, tiny_config

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.planning.gpus import Cluster
from nvfp4_plugins.planning.job import CpuTimes, Job, Setting, Workload
from nvfp4_plugins.planning.shape import Shape

STRICT = ExecutionSpec(alignment="strict")
FAST = ExecutionSpec.preset("fast", alignment="strict")


def qwen3_config(layers=48, **changes):
    return tiny_config(**{**QWEN3_30B_WIDTHS, "num_hidden_layers": layers, "vocab_size": 151936, **changes})


def qwen3_235b_config():
    widths = {"hidden_size": 4096, "moe_intermediate_size": 1536, "num_attention_heads": 64}
    return qwen3_config(94, max_position_embeddings=40960, **widths)


def deepseek_v3_config():
    config = learners_config("DeepSeek-V3")
    config.num_hidden_layers = 61
    return config


@functools.cache
def qwen3(layers=48, **changes):
    return Shape(qwen3_config(layers, **changes))


def make_job(shape, gpus="1xH200", spec=STRICT, work=None, cpu=None, **setting):
    setting = Setting(**{"precision": "nvfp4" if spec else "bf16", "spec": spec, **setting})
    return Job(shape, Cluster.parse(gpus), Workload(**work or {}), setting, cpu or CpuTimes())


def fixed_lengths(batch, prompt, response):
    return {"batch": batch, "prompt": prompt, "horizon": response, "median": response, "spread": 0}
