"""verl's whole `main_ppo`, with Megatron and vLLM."""

import runpy

import megatron_host
import pytest
from exports import export, loaded, tensors_in
from helpers import ROOT
from runs import ACTOR, IN_ONE_PROCESS, MODEL, ROLLOUT, train
from samplers import sync_checksum
from tiny import tiny_model
from transformers import AutoModelForCausalLM

from nvfp4_plugins import record


@pytest.mark.extended
def test_training_with_replay_a_reference_and_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", megatron_host.STAND_INS)
    task = runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")
    tiny_model(vocab_size=len(task["TOKENS"]), num_experts=8).save_pretrained(tmp_path / "tiny")
    task["write_tokenizer"](tmp_path / "tiny")
    settings = [
        f"{MODEL}.path={tmp_path}/tiny",
        "model_engine=megatron",
        *megatron_host.WITHOUT_TE,
        f"{ACTOR}.use_kl_loss=True",
        f"{ACTOR}.megatron.router_replay.mode=R3",
        f"{ROLLOUT}.enable_rollout_routing_replay=True",
        "trainer.total_training_steps=3",
        "trainer.save_freq=3",
    ]
    run = train(tmp_path, *settings, IN_ONE_PROCESS)
    run.assert_trained(3)
    print(gaps := run.series("nvfp4/logprob_gap_mean"))
    assert min(gaps) > 0 and max(gaps) < 0.1
    assert "reference rank 0 runs spec" in run.log and min(run.series("rollout_corr/rollout_is_mean")) > 0
    assert set(run.series("nvfp4/ratio_passes")) == {1} and "exactly 0" not in run.output
    # The first update has a ratio of 1, and the second one's follows the step that the first one took.
    assert set(run.series("nvfp4/clipped_first_update")) == {0} and all(run.series("actor/ppo_kl"))
    saved = tmp_path / "checkpoints/global_step_3"
    before, after = map(AutoModelForCausalLM.from_pretrained, (tmp_path / "tiny", saved / "actor/model/huggingface"))
    assert record.recorded_spec(after.config).alignment == "experts"
    holder = loaded(after, tensors_in(export(saved, tmp_path / "out")))
    assert holder.holds(after) and not holder.holds(before)
    assert sync_checksum(after) == run.series("nvfp4/sync_checksum")[-1]
