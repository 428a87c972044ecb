"""The ways into verl's `main_ppo`: its command line and a user's own script, with the flag and without it."""

import json
import runpy
import subprocess
import sys

import pytest
import ray
from helpers import ROOT
from manual import blocks
from runs import ACTOR, MODEL, ROLLOUT
from tiny import tiny_config
from verl.trainer import main_ppo
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
from verl.utils.config import omega_conf_to_dataclass

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.learners.verl import checkpoints, entry, job, trainer
from nvfp4_plugins.plugins.resume import RESUME_IN_BF16

MILES = record.make_record(ExecutionSpec.preset("miles", alignment="strict"))


@pytest.fixture
def arguments(tmp_path):
    tiny_config().save_pretrained(tmp_path / "model")
    folders = f"{MODEL}.path={tmp_path}/model", f"trainer.default_local_dir={tmp_path}", f"hydra.run.dir={tmp_path}"
    return [*folders, f"{ROLLOUT}.name=vllm", "algorithm.adv_estimator=grpo", f"{ACTOR}.use_dynamic_bsz=True"]


@pytest.fixture
def start(arguments, monkeypatch):
    """Calls a program with a command line. Returns the config and the task runner with which verl would start Ray."""
    started = []
    monkeypatch.setattr(
        main_ppo, "run_ppo", lambda config, task_runner_class: started.append((config, task_runner_class))
    )

    def run(program, *more):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments, *more])
        program()
        return started.pop()

    return run


def save_checkpoint(folder, **entries):
    tiny_config(**entries).save_pretrained(saved := folder / "global_step_3/actor/huggingface")
    (folder / "latest_checkpointed_iteration.txt").write_text("3")
    return saved / "config.json"


def spec(config):
    return json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["plugins"]["nvfp4"]["spec"]


def test_the_script_in_the_docs_takes_the_flag(start, tmp_path):
    def script():
        runpy.run_path(tmp_path / "train.py", run_name="__main__")

    (tmp_path / "train.py").write_text(blocks(ROOT / "docs/verl.md", "python")[0])
    config, runner = start(script, "--plugin", "nvfp4", "--nvfp4", "preset=miles")
    assert spec(config) == MILES["spec"] and runner is trainer.TaskRunner
    config, runner = start(script)
    assert "env_vars" not in config.ray_kwargs.ray_init.runtime_env and runner is not trainer.TaskRunner

    config, runner = start(lambda: entry.main(config, flags=["--plugin", "nvfp4", "--nvfp4", "preset=miles"]))
    assert spec(config) == MILES["spec"] and runner is trainer.TaskRunner


def test_a_script_that_would_lose_the_plugins_is_refused(start, monkeypatch, capsys):
    @ray.remote
    class Mine(main_ppo.TaskRunnerV1.__ray_actor_class__):
        pass

    for owner, name, value, words in (
        (main_ppo, "TaskRunnerV1", Mine, "TaskRunnerV1 was replaced"),
        (ray, "is_initialized", lambda: True, "let verl call ray.init"),
    ):
        monkeypatch.setattr(owner, name, value)
        with pytest.raises(SystemExit):
            start(entry.main, "--plugin=nvfp4")
        assert words in capsys.readouterr().err


def test_resuming_without_the_flag_is_refused_unless_asked_for(start, tmp_path, monkeypatch, capsys):
    saved = save_checkpoint(tmp_path, nvfp4=MILES)
    by_path = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={saved.parents[2]}"
    for more in ((), (*by_path, "trainer.default_local_dir=elsewhere")):
        with pytest.raises(SystemExit) as stop:
            start(main_ppo.main, *more)
        (line,) = capsys.readouterr().err.splitlines()
        assert (
            stop.value.code == 2 and "(preset miles)" in line and f"--plugin nvfp4, or set {RESUME_IN_BF16}=1" in line
        )
    start(main_ppo.main, "trainer.resume_mode=disable")

    monkeypatch.setenv(RESUME_IN_BF16, "1")
    config, _ = start(main_ppo.main)
    assert "Resuming it in BF16" in capsys.readouterr().out
    assert str(checkpoints.resumed_config(config).parents[2]) == find_latest_ckpt_path(str(tmp_path))


def test_no_other_checkpoint_stops_a_launch_without_the_flag(start, tmp_path, capsys):
    fresh, _ = start(main_ppo.main)
    saved = save_checkpoint(tmp_path)
    for content in (saved.read_bytes(), b"\xff{", b"[]", b'{"nvfp4": null}'):
        saved.write_bytes(content)
        checkpoints.check_without_flag(config := fresh.copy())
        assert config == fresh
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("no number")
    assert start(main_ppo.main)[0] == fresh and "nvfp4:" not in "".join(capsys.readouterr())


def test_a_run_in_bf16_does_not_inherit_the_record_of_its_starting_model(start, tmp_path, capsys):
    tiny_config(nvfp4=MILES, architectures=["Qwen3MoeForCausalLM"]).save_pretrained(tmp_path / "model")
    config, _ = start(main_ppo.main)
    assert "Without --plugin nvfp4 it trains in BF16" in capsys.readouterr().out
    learner = omega_conf_to_dataclass({**config.actor_rollout_ref.model, "load_tokenizer": False}).hf_config
    assert record.recorded_spec(learner) is None


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_the_command_line_ends_with_one_line(arguments):
    done = python("-m", "verl.trainer.main_ppo", *arguments, f"{MODEL}.lora_rank=8", "--plugin", "nvfp4")
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(f"nvfp4: error: {MODEL}.lora_rank=8: LoRA is not supported")
    done = python("-m", "verl.trainer.sft_trainer", "--plugin", "nvfp4")
    assert done.returncode == 2 and "main_ppo` only" in done.stderr


def test_without_the_flag_the_command_line_is_kept_and_nothing_heavy_loads():
    code = (
        "import sys, verl; loaded = 'nvfp4_plugins.learners.verl.entry' in sys.modules; "
        "import nvfp4_plugins.learners.verl.checkpoints; "
        "print(sys.argv[1:], loaded, 'nvfp4_plugins.ops' in sys.modules, 'verl.workers.engine' in sys.modules)"
    )
    assert python("-c", code, "--plugin", "theirs").stdout.splitlines()[-1] == "['--plugin', 'theirs'] True False False"
