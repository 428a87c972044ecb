"""Reads OpenRLHF's parsed arguments, by their dotted names, as a `Launch`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from ...errors import SettingError
from ...models.loading import card_memory
from ...plugins.launch import Feature, Launch
from ...samplers.settings import Rule, find_features
from ...samplers.vllm.arguments import engine_features

RECORD_FILE = "config.json"
"""The model's config, which we add to each of the actor's DeepSpeed checkpoints."""

_RULES: list[Rule] = [
    ("lora", "ds.lora.rank", (0,), "set it to 0"),
    ("not_bf16", "ds.param_dtype", ("bf16",), "set it to bf16"),
    ("other_quantization", "ds.load_in_4bit", (False,), "remove it"),
    ("other_expert_kernels", "ds.use_liger_kernel", (False,), "remove it"),
    ("other_learner", "ds.tensor_parallel_size", (1,), "set it to 1"),
    ("other_learner", "ds.deepcompile", (False,), "remove it"),
    ("blocks_strict", "ds.ring_attn_size", (1,), "set it to 1"),
    ("modified_distribution", "rollout.top_p", (1,), "set it to 1"),
    # An agent can pass penalties per request, or edit the context.
    ("custom_loop", "train.agent_func_path", (), "remove it"),
    ("stale_rollouts", "train.async_enable", (False,), "remove it"),
]


def read_launch(settings: Mapping[str, Any]) -> Launch:
    path = settings["actor.model_name_or_path"]
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=True)  # as OpenRLHF loads it
    except (OSError, TypeError, ValueError) as error:
        raise SettingError(f"the driver cannot read the config of --actor.model_name_or_path {path}: {error}") from None
    samples = settings["rollout.batch_size"] * settings["rollout.n_samples_per_prompt"]
    return Launch(
        model_config=config,
        features=list(_features(settings)),
        trust_remote_code=True,
        sampler_memory=card_memory(settings["vllm.gpu_memory_utilization"]),
        sampler_ranks=settings["vllm.tensor_parallel_size"],
        resumed_config=_resumed_config(settings),
        updates_per_rollout=max(1, samples // settings["train.batch_size"]) * settings["train.max_epochs"],
        has_ratio_pass=not settings["train.async_enable"],
    )


def _features(settings: Mapping[str, Any]) -> Iterator[Feature]:
    yield from find_features(_RULES, settings, "--")
    if not (engines := settings["vllm.num_engines"]):
        yield Feature("other_sampler", f"--vllm.num_engines={engines}", "set it to 1 or more")
    # vLLM raises smaller temperatures to this, or samples greedily.
    if (temperature := settings["rollout.temperature"]) < 0.01:
        yield Feature("modified_distribution", f"--rollout.temperature={temperature}", "use 0.01 or more")
    yield from engine_features({}, os.environ)


def _resumed_config(settings: Mapping[str, Any]) -> Path | None:
    latest = Path(
        settings["ckpt.path"], "_actor", "latest_universal" if settings["ds.use_universal_ckpt"] else "latest"
    )
    if not (settings["ckpt.load_enable"] and latest.exists()):
        return None
    # A universal checkpoint is converted from the one beside it.
    return latest.parent / latest.read_text().strip().removesuffix("_uni").removesuffix("_universal") / RECORD_FILE
