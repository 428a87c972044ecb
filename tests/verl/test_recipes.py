"""Each recipe's final arguments, through verl's own parser and validation."""

import json
import re
import runpy
import shlex

import pytest
from helpers import ROOT
from hydra import compose, initialize_config_module
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import validate_config

from nvfp4_plugins.learners.verl import driver, job
from nvfp4_plugins.plugins.manager import split_command_line
from recipes import UPSTREAM, command_of, launch_of, run_recipe, with_and_without_upstream

NODES = "./verl_nodes.sh"


def composed(arguments):
    assert arguments[:2] == ["-m", "verl.trainer.main_ppo"]
    requests, overrides = split_command_line(arguments[2:])
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", overrides), requests, overrides


@with_and_without_upstream
@pytest.mark.parametrize(("recipe", "sampler"), [("vllm", "vllm"), ("sglang", "sglang"), ("nodes", "vllm")])
def test_a_recipe_resolves_to_strict(tmp_path, recipe, sampler, upstream):
    mine = "trainer.resume_mode=disable", "algorithm.adv_estimator=grpo"
    config, requests, overrides = composed(command_of([f"./verl_{recipe}.sh", *mine], tmp_path, upstream))
    driver.configure(config, requests, overrides)
    validate_config(config, need_reference_policy(config), need_critic(config))

    settings = json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["plugins"]["nvfp4"]
    assert settings["spec"]["alignment"] == "strict" and settings["exact"]
    assert (config.actor_rollout_ref.rollout.name, config.data.max_response_length) == (sampler, 8192)
    assert config.data.train_files == f"{tmp_path}/my data/dapo-math-17k.parquet"
    assert config.actor_rollout_ref.rollout.tensor_model_parallel_size == 1
    assert config.trainer.nnodes == (2 if recipe == "nodes" else 1)


@pytest.mark.parametrize("python", ["/plain/python", "/my clone/python", "/it's $HOME (é)/python"])
def test_the_quickstart_gives_rays_shell_a_python_that_it_can_find(tmp_path, monkeypatch, python):
    monkeypatch.syspath_prepend(ROOT / "recipes/quickstart")
    command = runpy.run_path(ROOT / "recipes/quickstart/run.py")["command"]
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", python)
        arguments = command(tmp_path, tmp_path, [])[1:]
    runtime = composed(arguments)[0].ray_kwargs.ray_init.runtime_env
    assert shlex.split(runtime.get("py_executable") or python) == [python]


@with_and_without_upstream
def test_the_megatron_recipe_samples_on_one_gpu(tmp_path, upstream):
    config, *_ = composed(command_of(["./verl_megatron.sh"], tmp_path, upstream))
    assert config.actor_rollout_ref.rollout.tensor_model_parallel_size == 1


@with_and_without_upstream
def test_a_cluster_job_gets_the_users_variables_arguments_and_shared_folder(tmp_path, upstream):
    script = {"ROLLOUT_TP": "2", "MAX_RESPONSE_LENGTH": "100", "PROJECT_NAME": "mine", "EXPERIMENT_NAME": "first"}
    wanted = {"HF_TOKEN": "a\"b'c\\ é", "NCCL_DEBUG": "INFO", "MY_JUDGE": "strict"}
    local = {"VLLM_HOST_IP": "127.0.0.1", "CUDA_VISIBLE_DEVICES": "3", "MY_SECRET": "x"}
    mine = "trainer.logger=['console']", "+data.note='$HOME `id` \"a b\"; (c)'"
    variables = script | wanted | local | {"FORWARD_VARIABLES": "MY_JUDGE"}
    arguments, got = launch_of([NODES, *mine], tmp_path, upstream, **variables)
    assert arguments[-4:] == [*mine, "--plugin", "nvfp4"]
    assert wanted.items() <= got.items() and not local.keys() & got.keys()
    config, *_ = composed(arguments)
    assert config.trainer.default_local_dir == f"{tmp_path}/Ann's runs/mine/first"
    assert (config.actor_rollout_ref.rollout.tensor_model_parallel_size, config.data.max_response_length) == (2, 100)


def test_the_users_own_checkpoint_folder_wins(tmp_path):
    arguments, _ = launch_of([NODES, "trainer.default_local_dir=/shared/run"], tmp_path, False, OUTPUT_DIR="")
    assert composed(arguments)[0].trainer.default_local_dir == "/shared/run"


@pytest.mark.parametrize(
    ("name", "value", "arguments"),
    [
        ("OUTPUT_DIR", "", []),
        ("OUTPUT_DIR", "runs", []),
        ("OUTPUT_DIR", "/shared", ["trainer.default_local_dir=runs"]),
        ("DATA_DIR", "data", []),
        ("MODEL_PATH", "quickstart", []),
    ],
)
def test_a_path_that_would_lead_into_a_nodes_temporary_folder_is_refused(tmp_path, name, value, arguments):
    done = run_recipe([NODES, *arguments], tmp_path, False, **{name: value})
    assert done.returncode == 2 and re.fullmatch(rf"verl_nodes.sh: set {name}\b.* absolute path .*\n", done.stderr)


@pytest.mark.skipif(not UPSTREAM.exists(), reason="needs NVFP4_UPSTREAM")
def test_a_cluster_job_forwards_every_variable_that_the_scripts_read():
    scripts = UPSTREAM / "verl/examples/grpo_trainer/run_qwen3_30b_a3b_fsdp.sh", ROOT / "recipes/verl_vllm.sh"
    read = {name for script in scripts for name in re.findall(r"\$\{([A-Z_]+):[-?]", script.read_text())}
    # Those two choose `uv run`, which the recipe switches off.
    assert read - set(re.findall(r"\w+", (ROOT / "recipes" / NODES).read_text())) == {"VERL_USE_UV", "DEVICE"}
