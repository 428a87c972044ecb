"""verl's own `main_ppo`, with one vLLM sampler whose two data-parallel ranks share the experts."""

import pytest
import torch
from helpers import GPU
from runs import ROLLOUT, train
from transformers import AutoModelForCausalLM

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.sync import wire
from nvfp4_plugins.sync.sender import Sender


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs two GPUs")
def test_a_job_has_no_gap(tmp_path):
    ranks = "trainer.n_gpus_per_node=2", "+ray_kwargs.ray_init.num_gpus=2", f"{ROLLOUT}.tensor_model_parallel_size=1"
    ranks += f"{ROLLOUT}.data_parallel_size=2", f"{ROLLOUT}.expert_parallel_size=2"
    run = train(tmp_path, *ranks, "trainer.total_training_steps=3", skip_sync=None)
    assert run.code == 0 and run.series("nvfp4/sync_changed_fraction") == [1] * 3, run.output
    assert run.series("nvfp4/logprob_gap_max") == [0] * 3 and min(run.series("nvfp4/compared_tokens")) > 0
    assert "Worker_DP1_EP1" in run.log

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    whole = dict(Sender(model, ExecutionSpec())(model.state_dict(), torch.device("cpu"), 1 << 30, 1))
    experts = sum(tensor.nbytes for name, tensor in whole.items() if wire.Piece.parse(name))
    saved = [sum(tensor.nbytes for tensor in whole.values()) - sent for sent in run.series("nvfp4/sync_bytes")]
    assert saved == pytest.approx([experts / 2] * 3, abs=200)  # the JSON of the header and the checksums varies
