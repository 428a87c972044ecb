"""Real verl runs, through the quickstart."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import GPU, ROOT

from nvfp4_plugins.standins.environment import python_path

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
ENGINE = f"+{ROLLOUT}.engine_kwargs.vllm"
# As `engines.UNCOMPILED`, for vLLM's own models on a GPU.
UNCOMPILED = [f"{ENGINE}.compilation_config={{mode:0,cudagraph_mode:FULL_DECODE_ONLY}}"] * GPU
# Saves a process, and the time that it takes to start.
IN_ONE_PROCESS = f"{ENGINE}.distributed_executor_backend=uni"


@dataclasses.dataclass
class Run:
    folder: Path
    code: int
    output: str

    @property
    def log(self):
        return (self.folder / "log.txt").read_text()

    def series(self, name):
        steps = [json.loads(line)["data"] for line in (self.folder / "metrics.jsonl").read_text().splitlines()]
        return [step[name] for step in steps if name in step]

    def assert_trained(self, steps, share=1, sequences=128):
        """What holds in every training test. `share` of the sequences are compared after the first step."""
        assert self.code == 0, self.output
        assert len(norms := self.series("actor/grad_norm")) == steps and min(norms) > 0
        # The codes are a third of the tensors. A small step leaves the largest weights, and so the scales, as they are.
        assert min(self.series("nvfp4/sync_changed_fraction")) >= 1 / 3
        assert "NOTICED learner" in self.log and "NOTICED sampler" in self.log
        shares = [1] + [share] * (steps - 1)
        assert self.series("nvfp4/compared_share") == shares
        tokens = [length * part * sequences for length, part in zip(self.series("response_length/mean"), shares)]
        assert self.series("nvfp4/compared_tokens") == pytest.approx(tokens, rel=1e-4 if share == 1 else 0.3)
        assert min(self.series("nvfp4/sync_bytes")) > 0 and min(self.series("nvfp4/sync_seconds")) > 0


def variables(folder, **faults):
    """By default a sync is skipped after step 1, and then made up for."""
    return {
        **os.environ,
        "QUICKSTART_DIR": str(folder),
        "PYTHONPATH": python_path(ROOT / "tests" / "support"),
        "RAY_DEDUP_LOGS": "0",
        "PLANTED_FAULTS": json.dumps(faults or {"skip_sync": 1}),
        "VLLM_ALLOW_INSECURE_SERIALIZATION": str(int("corrupt_sampler" in faults)),
    }


def train(folder, *arguments, **faults):
    environment = variables(folder, **faults)
    command = [sys.executable, ROOT / "recipes/quickstart/run.py", "--plugin", "nvfp4", f"{MODEL}.external_lib=faults"]
    done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True, timeout=1200)
    return Run(folder, done.returncode, done.stdout + done.stderr)
