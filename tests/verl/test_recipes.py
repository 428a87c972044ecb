"""Each recipe's final arguments, through verl's own parser and validation."""

import json
import sys

import pytest
from hydra import compose, initialize_config_module
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import validate_config

from nvfp4_plugins.learners.verl import driver, job
from nvfp4_plugins.plugins.manager import split_command_line
from recipes import command_of, with_and_without_upstream


@with_and_without_upstream
@pytest.mark.parametrize(("recipe", "sampler"), [("vllm", "vllm"), ("sglang", "sglang"), ("nodes", "vllm")])
def test_a_recipe_resolves_to_strict(tmp_path, monkeypatch, recipe, sampler, upstream):
    monkeypatch.setattr(sys.modules["__main__"], "TaskRunnerV1", None, raising=False)
    mine = "trainer.resume_mode=disable", "algorithm.adv_estimator=grpo"
    arguments = command_of([f"./verl_{recipe}.sh", *mine], tmp_path, upstream)
    if recipe == "nodes":
        from ray.dashboard.modules.job.cli import submit

        assert arguments[:2] == ["job", "submit"]
        arguments = command_of(submit.make_context("submit", arguments[2:]).params["entrypoint"], tmp_path, upstream)
    assert arguments[:2] == ["-m", "verl.trainer.main_ppo"]
    requests, overrides = split_command_line(arguments[2:])
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides)
    driver.configure(config, requests, overrides)
    validate_config(config, need_reference_policy(config), need_critic(config))

    settings = json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["plugins"]["nvfp4"]
    assert settings["spec"]["alignment"] == "strict" and settings["exact"]
    assert (config.actor_rollout_ref.rollout.name, config.data.max_response_length) == (sampler, 8192)
    assert config.data.train_files == f"{tmp_path}/my data/dapo-math-17k.parquet"
    if upstream:
        assert config.actor_rollout_ref.rollout.tensor_model_parallel_size == 4
        assert config.trainer.nnodes == (2 if recipe == "nodes" else 1)
