"""A real verl run with the plugin in `int8_plugin`, and without `nvfp4`."""

import os
import re
import runpy
import subprocess
import sys

from clusters import QUICKSTART
from installations import declare
from runs import ACTOR, MODEL, ROLLOUT, Run, variables
from tiny import tiny_model


def assert_trains_a_dense_model(folder, *sampler_settings):
    """`nvfp4` would refuse this model."""
    declare(site := folder / "site", "int8", "1")
    (site / "int8-1.dist-info" / "entry_points.txt").write_text("[nvfp4_plugins]\nint8 = int8_plugin\n")
    (model := tiny_model("qwen3", vocab_size=32, tie_word_embeddings=False)).save_pretrained(folder / "dense")
    runpy.run_path(QUICKSTART / "echo_task.py")["write_tokenizer"](folder / "dense")

    settings = f"{MODEL}.path={folder}/dense", f"{MODEL}.external_lib=faults", "trainer.total_training_steps=3"
    settings += f"{ROLLOUT}.tensor_model_parallel_size=1", f"{ACTOR}.optim.lr=3e-3", *sampler_settings
    command = [sys.executable, QUICKSTART / "run.py", "--plugin", "int8", *settings]
    environment = variables(folder)
    environment["PYTHONPATH"] += f"{os.pathsep}{site}"
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    run = Run(folder, done.returncode, done.stdout + done.stderr)
    assert run.code == 0 and "runs spec" not in run.log, run.output

    # After each step the sampler's parameters have the bits of the decoded stream, which are not those of the masters.
    held = [int(value) for value in re.findall(r"INT8 sampler holds (\d+)", run.log)]
    assert held[-3:] == run.series("int8/checksum") and len({*held, *run.series("int8/masters")}) == 7
    assert max(run.series("int8/bytes")) < 0.6 * sum(2 * tensor.numel() for tensor in model.parameters())
    assert "NOTICED sampler" in run.log and "INT8 scores a batch" in run.log
    assert min(run.series("actor/grad_norm")) > 0 and 0 < max(run.series("int8/gap")) < 0.05
