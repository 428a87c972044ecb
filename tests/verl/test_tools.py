"""verl's own tool agent, through the example."""

import subprocess
import sys

import pytest
from helpers import ROOT
from runs import IN_ONE_PROCESS, ROLLOUT, Run, variables


@pytest.mark.extended
def test_the_example_has_no_gap_also_when_syncs_interrupt_its_turns(tmp_path):
    """With 16 sequences at a time, the sampler is in the middle of other trajectories whenever a batch is ready."""
    settings = "trainer.v1.trainer_mode=colocate_async", f"{ROLLOUT}.max_num_seqs=16", f"{ROLLOUT}.top_k=10"
    small = f"{ROLLOUT}.n=4", "trainer.total_training_steps=4", IN_ONE_PROCESS
    command = [sys.executable, ROOT / "recipes/quickstart/tool_task.py", "--plugin", "nvfp4", *settings, *small]
    done = subprocess.run(command, env=variables(tmp_path), capture_output=True, text=True, timeout=1200)
    run = Run(tmp_path, done.returncode, done.stdout + done.stderr)
    assert run.code == 0 and run.series("nvfp4/logprob_gap_max") == [0] * 4, run.output
    assert max(run.series("training/num_turns/max")) == 4 and max(run.series("critic/score/max")) >= 0.5
    assert max(run.series("actor/grad_norm")) > 0 and "brings an agent loop" in run.output
    assert set(run.series("nvfp4/ratio_passes")) == {1}
    # The tool's tokens are left out, and every other token of every turn has a known age.
    counts = ["compared_tokens", *(f"stale_tokens_age_{age}" for age in (1, 2, 3))]
    scored = sum(sum(run.series(f"nvfp4/{name}")) for name in counts) - sum(run.series("nvfp4/probe_tokens"))
    assert 0.5 < scored / (64 * sum(run.series("response_length/mean"))) < 0.99
    assert (
        set(run.series("nvfp4/stale_tokens_age_unknown")) == {0} and max(run.series("nvfp4/stale_gap_mean_age_1")) > 0
    )
