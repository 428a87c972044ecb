"""verl's own `main_ppo`, with one vLLM sampler whose two data-parallel ranks share the experts."""

import pytest
from helpers import GPU
from runs import ROLLOUT, train


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs two GPUs")
def test_a_job_has_no_gap(tmp_path):
    ranks = "trainer.n_gpus_per_node=2", "+ray_kwargs.ray_init.num_gpus=2", f"{ROLLOUT}.tensor_model_parallel_size=1"
    ranks += f"{ROLLOUT}.data_parallel_size=2", f"{ROLLOUT}.expert_parallel_size=2"
    run = train(tmp_path, *ranks, "trainer.total_training_steps=3", skip_sync=None)
    assert run.code == 0 and run.series("nvfp4/sync_changed_fraction") == [1] * 3, run.output
    assert run.series("nvfp4/logprob_gap_max") == [0] * 3 and min(run.series("nvfp4/compared_tokens")) > 0
    assert "Worker_DP1_EP1" in run.log
