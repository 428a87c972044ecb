"""The learning study from start to end, at its smallest size."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT

STUDY = ROOT / "benchmarks" / "study"


@pytest.mark.extended
def test_one_command_runs_every_arm_and_goes_on_after_a_cut(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(STUDY)
    from arms import ARMS

    def study(*arguments):
        command = [sys.executable, STUDY / "main.py", "--rehearse", "--folder", tmp_path, *arguments]
        subprocess.run(command, check=True, timeout=1800)
        return (tmp_path / "runs.jsonl").read_text().splitlines(keepends=True)

    (chosen,) = map(json.loads, study("--arms", "fast", "--seeds", "2"))
    assert (chosen["arm"], chosen["seed"]) == ("fast", 2)
    kept = study()[:-1]
    (tmp_path / "runs.jsonl").write_text("".join(kept))
    lines = study()
    assert lines[:-1] == kept
    runs = [json.loads(line) for line in lines]
    assert sorted((run["arm"], run["seed"]) for run in runs) == sorted((arm, seed) for arm in ARMS for seed in (1, 2))
    for run in runs:
        arm = ARMS[run["arm"]]
        exact = arm.sampler == arm.learner and arm.sampler.alignment == "strict"
        assert (max(run["gap"]) == 0) == exact, run["arm"]
        # A run this short may never answer right, and then has no advantage to learn from.
        assert max(run["gradient_norm"]) > 0 or not any(run["reward"]), run["arm"]
    assert {run["arm"] for run in runs if max(run["gradient_norm"]) > 0} == set(ARMS)
    tables = (tmp_path / "tables.md").read_text()
    assert all(f"| {arm} | 2 |" in tables for arm in ARMS) and len(list(tmp_path.glob("study-*.svg"))) == 3
