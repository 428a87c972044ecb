"""The smooth ratio in OpenRLHF's real actor, loss and DeepSpeed engine."""

import json
import subprocess
import sys

import pytest
from helpers import GPU
from openrlhf_runs import SUPPORT, environment, write_task

ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.skipif(GPU, reason="the made-up rollouts and the second model are on the CPU")
@pytest.mark.parametrize(
    "flags",
    [pytest.param([], marks=pytest.mark.extended), ["--train.dynamic_batch_enable"]],
    ids=["shuffled", "dynamic"],
)
def test_the_loss_gets_the_ratio_of_unquantized_experts_and_its_own_importance_weights(tmp_path, flags):
    write_task(tmp_path, 1)
    command = [sys.executable, SUPPORT / "openrlhf_updates.py", tmp_path, *flags]
    done = subprocess.run(command, env=environment() | ONE_RANK, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    one_epoch, two_epochs = json.loads((tmp_path / "seen.json").read_text())
    for seen in (one_epoch, two_epochs):
        # The loss subtracts the old values again, which rounds once in FP32.
        assert seen["error"] < 2e-6 and seen["error of W4A4"] > 0.01
        assert seen["vllm_kl"] == 0 < seen["actor_grad_norm"]
    # Of 4 mini-batches the first needs no pass. A second epoch needs them all scored beforehand.
    assert (one_epoch["passes"], two_epochs["passes"]) == (6 / 4, (4 + 7) / 8)
