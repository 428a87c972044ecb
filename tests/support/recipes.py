"""Runs a recipe as far as the trainer's command line, which it returns."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT
from tiny import QWEN3_30B_WIDTHS, tiny_config

UPSTREAM = Path(os.environ.get("NVFP4_UPSTREAM", ROOT.parent / "shared" / "upstream"))
"""Holds checkouts named verl and OpenRLHF. Their releases ship no scripts."""

with_and_without_upstream = pytest.mark.parametrize(
    "upstream",
    [
        pytest.param(
            True, id="upstream", marks=pytest.mark.skipif(not UPSTREAM.exists(), reason="needs NVFP4_UPSTREAM")
        ),
        pytest.param(False, id="our arguments alone"),
    ],
)
BARE_SCRIPTS = {
    "verl/examples/grpo_trainer/run_qwen3_30b_a3b_fsdp.sh": "python3 -m verl.trainer.main_ppo"
    ' "actor_rollout_ref.model.path=$MODEL_PATH" actor_rollout_ref.rollout.name=vllm'
    " actor_rollout_ref.actor.use_dynamic_bsz=True data.max_response_length=$MAX_RESPONSE_LENGTH"
    " actor_rollout_ref.rollout.tensor_model_parallel_size=${ROLLOUT_TP:-4} trainer.nnodes=${NNODES:-1}"
    ' trainer.project_name=${PROJECT_NAME:-p} trainer.experiment_name=${EXPERIMENT_NAME:-e} "$@"',
    "verl/examples/grpo_trainer/run_qwen3_30b_a3b_megatron.sh": "python3 -m verl.trainer.main_ppo model_engine=megatron"
    ' "actor_rollout_ref.model.path=$MODEL_PATH" actor_rollout_ref.rollout.name=vllm'
    " actor_rollout_ref.actor.use_dynamic_bsz=True actor_rollout_ref.actor.megatron.tensor_model_parallel_size=4"
    " actor_rollout_ref.rollout.tensor_model_parallel_size=${ROLLOUT_TP:-4}"
    ' actor_rollout_ref.actor.megatron.expert_model_parallel_size=$ACTOR_EP "$@"',
    "verl/examples/grpo_trainer/run_qwen3_235b_a22b_megatron.sh": "python3 -m verl.trainer.main_ppo"
    ' model_engine=megatron "actor_rollout_ref.model.path=$MODEL_PATH" actor_rollout_ref.rollout.name=vllm'
    " actor_rollout_ref.actor.use_dynamic_bsz=True actor_rollout_ref.actor.use_kl_loss=True"
    " actor_rollout_ref.{actor,ref}.megatron.{tensor,expert}_model_parallel_size=4"
    ' actor_rollout_ref.rollout.expert_parallel_size=$ROLLOUT_EP "$@"',
    **{
        f"verl/examples/grpo_trainer/run_{name}_megatron.sh": "python3 -m verl.trainer.main_ppo model_engine=megatron"
        ' "actor_rollout_ref.model.path=${HF_MODEL_PATH:-$MODEL_PATH}" actor_rollout_ref.rollout.name=vllm'
        " actor_rollout_ref.actor.use_dynamic_bsz=True actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2"
        ' actor_rollout_ref.actor.megatron.expert_tensor_parallel_size=1 "$@"'
        for name in ("deepseek_v3_671b", "qwen3_5_35b")
    },
    "OpenRLHF/examples/scripts/train_dapo_ray_hybrid_engine.sh": "python3 -m openrlhf.cli.train_ppo_ray"
    " --vllm.num_engines 4 --vllm.enforce_eager --train.colocate_all --algo.advantage.is_correction_enable",
}
# Prints the trainer's arguments and variables, and leaves any other use to Python.
TRAINER = """
import json, os, sys
if sys.argv[1] not in ("-m", "run"):
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
print(json.dumps([sys.argv[1:], dict(os.environ)]))
"""
# `ray job submit` with Ray's own parsing and quoting. The job runs here, with none of the submitter's variables.
RAY = """
import os, subprocess, sys
from ray.dashboard.modules.job import cli
assert sys.argv[1:3] == ["job", "submit"]
given = cli.submit.make_context("submit", sys.argv[3:]).params
job = cli.parse_runtime_env_args(given["runtime_env"], given["runtime_env_json"], given["working_dir"])
variables = {"PATH": os.environ["PATH"], "HOME": "/nowhere", **job.get("env_vars", {})}
sys.exit(subprocess.call(cli.list2cmdline(given["entrypoint"]), shell=True, cwd=job["working_dir"], env=variables))
"""


def run_recipe(command, folder, upstream, **variables):
    tiny_config(**QWEN3_30B_WIDTHS, num_hidden_layers=48, vocab_size=151936).save_pretrained(folder / "model")
    for name, text in BARE_SCRIPTS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "bin").mkdir(exist_ok=True)
    for program, text in {"python3": TRAINER, "nvfp4": TRAINER, "ray": RAY}.items():
        (folder / "bin" / program).write_text(f"#!{sys.executable}{text}")
        (folder / "bin" / program).chmod(0o755)
    checkouts = UPSTREAM if upstream else folder
    environment = os.environ | {
        "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
        "VERL_DIR": str(checkouts / "verl"),
        "OPENRLHF_DIR": str(checkouts / "OpenRLHF"),
        "DATA_DIR": str(folder / "my data"),
        "OUTPUT_DIR": str(folder / "Ann's runs"),
        "MODEL_PATH": str(folder / "model"),
        "RAY_ADDRESS": "http://127.0.0.1:8265",
    }
    return subprocess.run(command, cwd=ROOT / "recipes", env=environment | variables, capture_output=True, text=True)


def launch_of(command, folder, upstream, **variables):
    """The trainer's arguments, and its environment variables."""
    done = run_recipe(command, folder, upstream, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def command_of(command, folder, upstream):
    return launch_of(command, folder, upstream)[0]
