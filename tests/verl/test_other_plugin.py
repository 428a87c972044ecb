"""A plugin other than `nvfp4`, alone, under real verl and real vLLM."""

import re
import runpy
import subprocess
import sys

import pytest
from clusters import QUICKSTART
from hydra import compose, initialize_config_module
from installations import declare
from runs import ACTOR, IN_ONE_PROCESS, MODEL, ROLLOUT, UNCOMPILED, Run, variables
from tiny import tiny_model

from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.learners.verl import driver


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Installs the plugin, and writes a dense model, which `nvfp4` would refuse."""
    declare(site := tmp_path / "site", "int8", "1")
    (site / "int8-1.dist-info" / "entry_points.txt").write_text("[nvfp4_plugins]\nint8 = int8_plugin\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    (model := tiny_model("qwen3", tie_word_embeddings=False)).save_pretrained(tmp_path / "dense")
    runpy.run_path(QUICKSTART / "echo_task.py")["write_tokenizer"](tmp_path / "dense")
    return model


@pytest.mark.extended
def test_its_own_weight_format_and_scorer_train_a_dense_model(model, tmp_path):
    settings = f"{MODEL}.path={tmp_path}/dense", f"{MODEL}.external_lib=faults", "trainer.total_training_steps=3"
    settings += f"{ROLLOUT}.tensor_model_parallel_size=1", f"{ACTOR}.optim.lr=3e-3", IN_ONE_PROCESS, *UNCOMPILED
    command = [sys.executable, QUICKSTART / "run.py", "--plugin", "int8", *settings]
    done = subprocess.run(command, env=variables(tmp_path), capture_output=True, text=True, timeout=1200)
    run = Run(tmp_path, done.returncode, done.stdout + done.stderr)
    assert run.code == 0 and "runs spec" not in run.log, run.output

    # After each step vLLM's parameters have the bits of the decoded stream, which are not those of the masters.
    held = [int(value) for value in re.findall(r"INT8 sampler holds (\d+)", run.log)]
    assert held[-3:] == run.series("int8/checksum") and len({*held, *run.series("int8/masters")}) == 7
    assert max(run.series("int8/bytes")) < 0.6 * sum(2 * tensor.numel() for tensor in model.parameters())
    assert "NOTICED sampler" in run.log and "INT8 scores a batch" in run.log
    assert min(run.series("actor/grad_norm")) > 0 and 0 < max(run.series("int8/gap")) < 0.05


def test_it_is_refused_where_nothing_would_call_its_receiver(model, tmp_path):
    overrides = [f"{MODEL}.path={tmp_path}/dense", f"{ROLLOUT}.name=sglang"]
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides)
    with pytest.raises(SettingError, match="--plugin int8 can receive weights in vLLM only"):
        driver.configure(config, {"int8": {}}, overrides)
