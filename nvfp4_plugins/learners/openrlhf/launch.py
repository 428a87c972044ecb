"""Reads OpenRLHF's parsed arguments, by their dotted names, as a `Launch`."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import AutoConfig

from ...errors import SettingError
from ...models.loading import gpu_memory, path_mistake
from ...plugins.launch import Feature, Launch
from ...samplers.settings import Rule, find_features
from ...samplers.vllm.arguments import engine_features
from ...truncation import Truncation
from .checkpoints import resumed_folder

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
    ("blocks_strict", "data.max_images_per_prompt", (0,), "strict runs text only"),
    ("truncation", "rollout.top_p", (1,), "set it to 1"),
    # An agent can pass penalties per request, or edit the context.
    ("custom_loop", "train.agent_func_path", (), "remove it"),
    ("stale_rollouts", "train.async_enable", (False,), "remove it"),
]


def read_launch(settings: Mapping[str, Any]) -> Launch:
    """Builds the `Launch`. Raises `SettingError` if the model's config cannot be read."""
    path = settings["actor.model_name_or_path"]
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=True)  # as OpenRLHF loads it
    except (OSError, TypeError, ValueError) as error:
        cause = path_mistake(str(path), error) or error
        raise SettingError(f"the driver cannot read the config of --actor.model_name_or_path {path}: {cause}") from None
    resumed = resumed_folder(settings)
    return Launch(
        model_config=config,
        features=list(_features(settings)),
        trust_remote_code=True,
        sampler_memory=gpu_memory(settings["vllm.gpu_memory_utilization"]),
        sampler_ranks=settings["vllm.tensor_parallel_size"],
        resumed_config=resumed and resumed / RECORD_FILE,
        updates_per_rollout=_updates_per_rollout(settings),
        environment=dict(os.environ),
        has_ratio_pass=True,
        request_tokens=settings["data.max_len"],
        truncation=Truncation(top_p=settings["rollout.top_p"]),
    )


def _features(settings: Mapping[str, Any]) -> Iterator[Feature]:
    yield from find_features(_RULES, settings, "--")
    if not (engines := settings["vllm.num_engines"]):
        yield Feature("other_sampler", f"--vllm.num_engines={engines}", "set it to 1 or more")
    # vLLM clamps smaller temperatures up to this value, or samples greedily.
    if (temperature := settings["rollout.temperature"]) < 0.01:
        yield Feature("modified_distribution", f"--rollout.temperature={temperature}", "use 0.01 or more")
    yield from engine_features({}, os.environ)


def _updates_per_rollout(settings: Mapping[str, Any]) -> int:
    prompts, batch, epochs = (settings[key] for key in ("rollout.batch_size", "train.batch_size", "train.max_epochs"))
    samples = min(prompts, settings["rollout.vllm_generate_batch_size"] or prompts)
    samples *= settings["rollout.n_samples_per_prompt"]
    if settings["train.dynamic_batch_enable"]:
        return max(1, samples // batch * epochs)
    # DeepSpeed carries an unfinished batch over, so a later rollout can begin shortly before an optimizer step.
    # An episode's last rollout takes the prompts that are left, and so can leave any number behind.
    carried = batch - (1 if settings["train.num_episodes"] > 1 else math.gcd(samples * epochs, batch))
    return math.ceil((carried + samples * epochs) / batch)
