"""OpenRLHF's own `train_ppo_ray` with Ray, DeepSpeed and vLLM."""

import json
import re
import shutil

import pytest
from exports import export, loaded, tensors_in
from helpers import same_bits
from openrlhf_runs import PATCHED, train, write_task
from overlays import patched
from samplers import sync_checksum
from transformers import AutoModelForCausalLM

from nvfp4_plugins import ExecutionSpec, record

ZERO3 = "--ds.zero_stage 3 --actor.num_nodes 2 --actor.gradient_checkpointing_enable --ckpt.save_steps 3"
SPEC = ExecutionSpec(alignment="strict")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """The patched program, on two nodes."""
    folder = tmp_path_factory.mktemp("first")
    write_task(folder, 3)
    more = f"{ZERO3} --rollout.temperature 0.7 --actor.entropy_coef 0.001 --actor.aux_loss_coef 0.001 --ckpt.save_hf"
    more += " --rollout.top_p 0.95 --nvfp4 top_k=20"
    return train(folder, more, PATCHED, gpus=(2, 1), base=patched("openrlhf", folder / "site"))


def test_zero3_trains_with_no_gap(first):
    assert first.code == 0, first.output
    first.assert_trained(3)
    assert set(first.series("nvfp4/logprob_gap_max")) == set(first.series("vllm_kl")) == {0}
    assert (
        set(first.series("nvfp4/clipped_first_update")) == {0} and max(first.series("nvfp4/clipped_later_updates")) > 0
    )
    assert "set --algo.advantage.is_correction_mode=clip (was mask)" in first.output
    assert "truncation top_k=20, top_p=0.95" in first.output
    assert first.series("nvfp4/ratio_passes") == [1] * 3 and min(first.series("nvfp4/ratio_pass_seconds")) > 0


def test_every_worker_of_two_nodes_reports_the_same_fingerprint(first):
    reports = set(re.findall(r"nvfp4: (\w+ rank \d) runs spec (\w+)", first.output))
    assert reports == {(worker, SPEC.fingerprint) for worker in ("actor rank 0", "actor rank 1", "sampler rank 0")}


def test_two_ranks_trained_every_parameter_and_sent_what_one_would(first):
    before, after = (AutoModelForCausalLM.from_pretrained(first.folder / name) for name in ("model", "final"))
    assert record.recorded_spec(after.config) == SPEC
    assert [name for name, tensor in after.state_dict().items() if same_bits(tensor, before.state_dict()[name])] == []
    checksums = first.series("nvfp4/sync_checksum")
    assert checksums[-1] == sync_checksum(after) != checksums[-2]


@pytest.mark.parametrize("saved", ["final", "checkpoints/global_step3_hf"])
def test_the_export_has_the_bytes_that_the_sampler_held(first, tmp_path, saved):
    before, after = (AutoModelForCausalLM.from_pretrained(first.folder / name) for name in ("model", "final"))
    holder = loaded(after, tensors_in(export(first.folder / saved, tmp_path / "out")))
    assert holder.holds(after) and not holder.holds(before)


@pytest.mark.extended
def test_a_resumed_run_has_the_same_sampler_bytes_and_a_broken_sync_stops_it(first, tmp_path):
    write_task(tmp_path, 5)
    shutil.copytree(first.folder / "checkpoints", tmp_path / "checkpoints")
    run = train(tmp_path, f"{ZERO3} --ckpt.load_enable", flipped_bits=3)
    assert f"checksum {first.series('nvfp4/sync_checksum')[-1]}" in run.output, run.output
    assert "Global step 4" in run.output and run.series("nvfp4/logprob_gap_max") == [0]
    assert run.code != 0 and "has a wrong checksum: the transport changed it" in run.output


@pytest.mark.extended
def test_async_zero2_with_a_reference_and_a_bf16_critic(tmp_path):
    write_task(tmp_path, 3)
    more = "--train.async_enable --algo.advantage.estimator gae --algo.kl.init_coef 0.01 --critic.save_value_network"
    run = train(tmp_path, more)
    assert run.code == 0, run.output
    run.assert_trained(3)
    assert run.series("nvfp4/logprob_gap_max") == [0] * 3 and run.series("kl")[0] == 0
    assert run.series("nvfp4/probe_tokens")[0] == 0 < max(run.series("nvfp4/stale_tokens_age_1"))
    assert set(re.findall(r"nvfp4: (\w+) rank 0 runs", run.output)) == {"actor", "reference", "sampler"}
    assert run.series("nvfp4/ratio_passes") == [1] * 3 and "exactly 0" not in run.output
    assert record.KEY not in json.loads((tmp_path / "final_critic" / "config.json").read_text())


@pytest.mark.extended
def test_partial_rollouts_run_clean_until_the_sampler_computes_something_else(tmp_path):
    write_task(tmp_path, 5)
    more = "--train.async_enable --train.partial_rollout_enable --vllm.enable_prefix_caching"
    run = train(tmp_path, f"{more} --rollout.top_p 0.95 --nvfp4 top_k=20 --nvfp4 min_p=0.01", wrong_weights=3)
    run.assert_trained(3)
    assert run.series("nvfp4/logprob_gap_max") == run.series("nvfp4/clipped_first_update") == [0] * 3
    assert run.series("vllm_kl")[0] == 0 < max(run.series("nvfp4/probe_tokens"))
    assert run.code != 0 and re.search(r"step 4: .* tokens with the learner's weights differ", run.output)


@pytest.mark.extended
def test_wrong_weights_show_as_a_gap_that_saves_its_evidence(tmp_path):
    write_task(tmp_path, 4)
    run = train(tmp_path, "--vllm.enable_prefix_caching", wrong_weights=4)
    run.assert_trained(3)
    assert set(run.series("nvfp4/logprob_gap_max")) == {0}
    assert run.code != 0 and "step 4: alignment is strict, but" in run.output
    line = json.loads((tmp_path / "checkpoints/_actor/global_step3/nvfp4_gap.jsonl").read_text())
    assert line["learner_logprob"] != line["sampler_logprob"]


@pytest.mark.extended
def test_a_gap_at_the_first_step_saves_the_sequence_alone(tmp_path):
    write_task(tmp_path, 2)
    run = train(tmp_path, "", wrong_weights=1)
    assert run.code != 0 and re.search(r"step 1: alignment is strict, but .* of 64 trajectories", run.output)
    assert json.loads((tmp_path / "checkpoints/nvfp4_gap.jsonl").read_text())["version"] == 1
    assert f"nvfp4 diagnose {tmp_path}/model --sampler=vllm" in run.output


@pytest.mark.extended
def test_experts_alignment_has_a_small_gap(tmp_path):
    write_task(tmp_path, 3)
    run = train(tmp_path, "--nvfp4 alignment=experts")
    assert run.code == 0, run.output
    run.assert_trained(3)
    assert 0 < min(run.series("nvfp4/logprob_gap_mean")) <= max(run.series("nvfp4/logprob_gap_mean")) < 0.1
