"""Prepares the quickstart's files, runs verl's `main_ppo` on this machine alone, and sums up the result.

QUICKSTART_DIR moves the output from outputs/quickstart.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import echo_task
import torch
import transformers

HERE = Path(__file__).resolve().parent
LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this binds Ray to loopback
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
# Ray's defaults assume a larger machine.
FEW_CORES = {
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
}
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
FSDP_ONLY = f"{ACTOR}.strategy", f"{ACTOR}.fsdp_config"


def training(out):
    return {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": out / "prompts.jsonl",
        "data.val_files": out / "prompts.jsonl",
        "data.train_batch_size": 16,
        "data.max_prompt_length": 16,
        "data.max_response_length": 4,
        "data.seed": 0,
        "actor_rollout_ref.model.path": out / "model",
        "+actor_rollout_ref.model.override_config.attn_implementation": "sdpa",
        f"{ACTOR}.strategy": "fsdp2",
        f"{ACTOR}.optim.lr": 1e-3,
        f"{ACTOR}.ppo_mini_batch_size": 8,
        f"{ACTOR}.use_dynamic_bsz": True,
        f"{ROLLOUT}.name": "vllm",
        f"{ROLLOUT}.n": 8,
        "reward.custom_reward_function.path": HERE / "echo_task.py",
        "trainer.total_training_steps": 30,
        "trainer.val_before_train": False,
        "trainer.resume_mode": "disable",
        "trainer.logger": ["console", "file"],
        "trainer.default_local_dir": out / "checkpoints",
        "hydra.run.dir": out / "hydra",
    }


def machine():
    settings = {
        "data.dataloader_num_workers": 0,
        f"{ACTOR}.fsdp_config.use_torch_compile": False,
        f"{ROLLOUT}.max_num_seqs": 128,
        f"{ROLLOUT}.gpu_memory_utilization": 0.15,
        f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes": 256 << 20,
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 64,
        f"{ROLLOUT}.agent.num_workers": 1,
        "reward.num_workers": 1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "trainer.n_gpus_per_node": 1,
    }
    if not torch.cuda.is_available():
        settings |= {
            "trainer.device": "cpu",
            f"{ROLLOUT}.enforce_eager": True,
            f"{ROLLOUT}.free_cache_engine": False,
            f"+{ROLLOUT}.enable_sleep_mode": False,
        }
    return settings


def local_ray(scratch):
    # Ray puts Python's path into a shell command as it is, and would wait for ever for workers that cannot start.
    python = shlex.quote(sys.executable)
    return {
        **({} if python == sys.executable else {"++ray_kwargs.ray_init.runtime_env.py_executable": python}),
        "ray_kwargs.ray_init.num_cpus": 16,
        "+ray_kwargs.ray_init.address": "local",
        "+ray_kwargs.ray_init.include_dashboard": False,
        "+ray_kwargs.ray_init.object_store_memory": 256 << 20,
        "+ray_kwargs.ray_init._temp_dir": scratch,
        **({} if torch.cuda.is_available() else {"+ray_kwargs.ray_init.num_gpus": 1}),
    }


def environment(out):
    variables, modules = {**os.environ, **LOCAL_ONLY, **FEW_CORES}, ["no_dashboard"]
    if not torch.cuda.is_available():
        from nvfp4_plugins.standins.environment import VERL_MODULE, VERL_ON_CPU

        variables |= {**VERL_ON_CPU, "OMP_NUM_THREADS": "1"}
        modules.append(VERL_MODULE)
    modules += filter(None, [os.environ.get("VERL_USE_EXTERNAL_MODULES")])
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a dozen processes compiles torch anew
    return variables | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "VERL_USE_EXTERNAL_MODULES": ",".join(modules),
        "VERL_FILE_LOGGER_PATH": str(out / "metrics.jsonl"),
    }


def command(out, scratch, arguments):
    def quoted(value):
        return json.dumps(value, ensure_ascii=False, default=str)

    given = {argument.lstrip("+").partition("=")[0] for argument in arguments}
    ours = training(out) | machine() | ({} if "ray_kwargs.ray_init.address" in given else local_ray(scratch))
    settings = {key: value for key, value in ours.items() if key.lstrip("+") not in given}
    if "model_engine" in given:
        settings = {key: value for key, value in settings.items() if not key.startswith(FSDP_ONLY)}
    return [
        sys.executable,
        "-m",
        "verl.trainer.main_ppo",
        *(f"{k}={quoted(v)}" for k, v in settings.items()),
        *arguments,
    ]


def follow(process, log):
    """Shows the plugin's lines and each step's reward, and keeps the whole log. Returns the alignment's line."""
    alignment = "none: the plugin is off"
    for line in process.stdout:
        log.write(line)
        if plugin := re.search(r"^nvfp4: .*|nvfp4: (step|first sync).*", line):
            print(plugin[0])
            alignment = plugin[0].partition("nvfp4: alignment ")[2] or alignment
        elif step := re.search(r"step:(\d+) - .*critic/score/mean:(?:np\.\w+\()?([\d.]+)", line):
            print(f"step {step[1]:>3}   reward {float(step[2]):.3f}", flush=True)
    return alignment


def summarize(out, alignment):
    steps = [json.loads(line)["data"] for line in (out / "metrics.jsonl").read_text().splitlines()]

    def series(name):
        return [step[name] for step in steps if name in step]

    print()
    if rewards := series("critic/score/mean"):
        print(f"reward     {rewards[0]:.2f} at first, {mean(rewards[-3:]):.2f} at last, over {len(rewards)} steps")
    if gaps := series("nvfp4/logprob_gap_max"):
        print(f"gap        at most {max(gaps):g} nats, over {sum(series('nvfp4/compared_tokens')):,} tokens")
    if sizes := series("nvfp4/sync_bytes"):
        print(f"sync       {sizes[-1] / 2**20:.2f} MiB per step")
    print(f"alignment  {alignment}\nmetrics    {out / 'metrics.jsonl'}")


def main():
    transformers.logging.disable_progress_bar()
    out = Path(os.environ.get("QUICKSTART_DIR", HERE.parents[1] / "outputs" / "quickstart")).resolve()
    out.mkdir(parents=True, exist_ok=True)
    echo_task.write_model(out / "model")
    echo_task.write_prompts(out / "prompts.jsonl")
    device = "GPU" if torch.cuda.is_available() else "CPU"
    print(
        f"Starting verl and vLLM on the {device}, which takes a few minutes. The log is {out / 'log.txt'}", flush=True
    )

    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray") as scratch, (out / "log.txt").open("w", buffering=1) as log:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(command(out, Path(scratch), sys.argv[1:]), env=environment(out), **pipes) as process:
            alignment = follow(process, log)
    if process.returncode:
        tail = (out / "log.txt").read_text().splitlines()[-25:]
        sys.exit("\n".join([*tail, f"verl failed. The whole log is {out / 'log.txt'}"]))
    summarize(out, alignment)


if __name__ == "__main__":
    main()
