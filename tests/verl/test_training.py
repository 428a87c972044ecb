"""verl's own `main_ppo` with Ray, FSDP2 and vLLM."""

import json
import os
import re
import runpy
import shlex
import types
from statistics import mean
from unittest import mock

import pytest
import torch
import torch.distributed.tensor
from clusters import QUICKSTART, cluster, quickstart_environment
from exports import export, loaded, tensors_in
from helpers import DEVICE
from runs import ACTOR, ENGINE, MODEL, ROLLOUT, UNCOMPILED, train, variables
from samplers import sync_checksum
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from nvfp4_plugins import ExecutionSpec, cli, record
from nvfp4_plugins.learners.verl import job
from nvfp4_plugins.learners.verl.batches import MiniBatches

echo_task = types.SimpleNamespace(**runpy.run_path(str(QUICKSTART / "echo_task.py")))
REWARD = "critic/score/mean"


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    return train(tmp_path_factory.mktemp("quickstart"), "trainer.save_freq=30")


def test_the_quickstart_learns_with_no_gap(quickstart):
    quickstart.assert_trained(30, share=1 / 2)
    assert "skipping the scoring pass" in quickstart.output
    assert set(quickstart.series("nvfp4/logprob_gap_max")) == {0}
    # Only the first step has a scoring pass, without which verl would compare the sampler's values with their copy.
    assert quickstart.series("rollout_corr/rollout_is_max") == [1] and quickstart.series("rollout_corr/kl") == [0]
    assert len(quickstart.series("actor/entropy")) == 30 and "the gap is exactly 0" in quickstart.output
    assert (
        set(quickstart.series("nvfp4/ratio_passes")) == {1} and min(quickstart.series("nvfp4/ratio_pass_seconds")) > 0
    )
    assert set(quickstart.series("nvfp4/clipped_first_update")) == {0}
    assert max(quickstart.series("nvfp4/clipped_later_updates")) > 0
    assert "gap        at most 0 nats" in quickstart.output and "alignment  strict" in quickstart.output


def test_the_server_skips_to_whole_responses_and_the_trainer_polls_for_them_often(quickstart):
    assert re.search(r"LOOPS WholeResponses, polled every [01]\.\d+ s", quickstart.log)


@pytest.mark.extended
def test_the_control_at_learning_rate_0_does_not(quickstart, tmp_path):
    """Also other paths: a scoring pass, padding, fused scoring, a temperature, a reference, 8-bit keys, top-p."""
    control = train(
        tmp_path,
        *("--nvfp4", "bf16_last_layers=0.5"),
        *("--nvfp4", "on_gap=warn"),
        f"{ENGINE}.kv_cache_dtype=fp8",
        f"{ACTOR}.shuffle=True",
        "trainer.total_training_steps=5",
        f"{ACTOR}.optim.lr=0",
        f"{ACTOR}.use_kl_loss=True",
        f"{MODEL}.use_remove_padding=False",
        f"{MODEL}.use_fused_kernels=True",
        f"{ROLLOUT}.temperature=0.7",
        f"{ROLLOUT}.top_p=0.95",
    )
    assert control.code == 0 and "selects kv_cache=int8" in control.log, control.output
    assert mean(quickstart.series(REWARD)[-5:]) > max(control.series(REWARD)) + 0.3
    assert control.series("nvfp4/compared_tokens") == [round(128 * n) for n in control.series("response_length/mean")]
    assert min(control.series("actor/grad_norm")) > 0 and "NOTICED sampler" in control.log
    for name in ("nvfp4/logprob_gap_max", "nvfp4/sync_changed_fraction", "actor/kl_loss", "actor/ppo_kl"):
        assert set(control.series(name)) == {0}, name
    # So the ratio of 1 was measured, by passes that found each sequence again after the shuffle.
    assert set(control.series("nvfp4/ratio_passes")) == {1} and control.series("rollout_corr/kl") == [0] * 5
    assert {*control.series("rollout_corr/rollout_is_min"), *control.series("rollout_corr/rollout_is_max")} == {1}
    assert "truncation top_p=0.95" in control.log and set(control.series("nvfp4/clipped_first_update")) == {0}


def test_the_export_has_the_bytes_that_the_sampler_held(quickstart, tmp_path):
    saved = quickstart.folder / "checkpoints" / "global_step_30"
    config = AutoConfig.from_pretrained(saved / "actor" / "huggingface")
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(DEVICE)
    holder = loaded(model, tensors_in(export(saved, tmp_path / "out")))
    assert not holder.holds(model)
    shards = torch.load(saved / "actor" / "model_world_size_1_rank_0.pt")
    model.load_state_dict({name: tensor.to_local() for name, tensor in shards.items()})
    assert holder.holds(model) and sync_checksum(model) == quickstart.series("nvfp4/sync_checksum")[-1]


def test_a_resumed_run_carries_on_and_a_later_gap_in_the_last_mini_batch_saves_its_evidence(quickstart, tmp_path):
    """There is no scoring pass, so the first update must draw the one corrupt trajectory, find its gap and not step."""
    saved = quickstart.folder / "checkpoints" / "global_step_30"
    config = json.loads((saved / "actor" / "huggingface" / "config.json").read_text())
    assert record.read_record(config["nvfp4"]) == ExecutionSpec(alignment="strict")

    updates = MiniBatches(rows=128, ranks=1, size=64, shuffle=False, seed=42)
    caught = next(step for step in range(32, 40) if 127 in updates.random_order(step)[:64])
    resume = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={saved}", "trainer.total_training_steps=40"
    run = train(tmp_path, *resume, "trainer.save_freq=1", corrupt_last_from=32, skip_sync=31)
    assert run.code != 0 and f"step {caught}: alignment is strict, but" in run.output, run.output
    assert "in 1 of 64 trajectories (a random 50% of the step's)" in run.output and "NOTICED sampler" in run.log
    assert run.series("nvfp4/compared_share") == [1] + [0.5] * (caught - 32)
    assert run.series("nvfp4/compared_tokens")[0] == round(128 * run.series("response_length/mean")[0])
    assert run.series("actor/grad_norm")[0] > 0 and run.series("nvfp4/sync_changed_fraction")[0] == 1
    assert run.series(REWARD)[0] > mean(quickstart.series(REWARD)[-5:]) - 0.2
    line = json.loads((tmp_path / "checkpoints" / f"global_step_{caught}" / "nvfp4_gap.jsonl").read_text())
    assert line["learner_logprob"] != line["sampler_logprob"] and len(line["prompt_token_ids"]) >= 4
    before, kept = (
        torch.load(tmp_path / "checkpoints" / f"global_step_{step}" / "actor" / "model_world_size_1_rank_0.pt")
        for step in (caught - 1, caught)
    )
    assert all(torch.equal(before[name].to_local(), kept[name].to_local()) for name in before)


@pytest.mark.extended
def test_a_gap_at_the_first_step_stops_the_run_even_under_bypass_mode(tmp_path):
    run = train(tmp_path, "algorithm.rollout_correction.bypass_mode=True", corrupt_sampler=0)
    assert run.code != 0 and re.search(r"step 1: alignment is strict, but .* of 128 trajectories,", run.output)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["nvfp4_gap.jsonl"]
    command = shlex.split(re.search(r"run `nvfp4 (diagnose .*?)`", run.output)[1])
    assert cli.main([*command, "--sampler=transformers", "--sequences=2", "--tokens=2", "--no-control"]) == 0


def with_one_loop(folder, name):
    """Settings under which the last prompt of step 3 names this agent loop."""
    row = {"data_source": "echo", "prompt": [{"role": "user", "content": "1"}], "reward_model": {"ground_truth": "1"}}
    rows = (row | {"agent_name": name if index == 47 else "single_turn_agent"} for index in range(64))
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.train_files={path}", "data.shuffle=False"


@pytest.mark.extended
def test_truncation_clips_nothing_under_bypass_mode_and_a_penalty_stops_the_run_by_name(tmp_path):
    """With GSPO's narrow range, and with 32 tokens, so that 20 are not all of them."""
    echo_task.write_model(model := tmp_path / "wider")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(list("abcdefghijklmnopqr"))
    tokenizer.save_pretrained(model)
    truncation = f"{ROLLOUT}.top_k=20", f"{ROLLOUT}.top_p=0.95", "--nvfp4=min_p=0.3", f"{MODEL}.path={model}"
    gspo = f"{ACTOR}.policy_loss.loss_mode=gspo", *(f"{ACTOR}.clip_ratio_{side}=0.0003" for side in ("low", "high"))
    bypass = "algorithm.rollout_correction.bypass_mode=True", f"{ACTOR}.optim.lr=1e-5", "trainer.total_training_steps=3"
    run = train(tmp_path, *truncation, *gspo, *bypass, *with_one_loop(tmp_path, "penalized"), editing_loop=True)
    assert run.series("nvfp4/logprob_gap_max") == run.series("nvfp4/clipped_first_update") == [0, 0], run.output
    assert run.series("nvfp4/compared_share") == [1, 0.5] and "the gap is exactly 0" in run.output
    assert min(run.series("nvfp4/clipped_later_updates")) > 0 and min(run.series("actor/grad_norm")) > 0
    assert run.code != 0 and re.search(r"step 3: .* of 128 trajectories,.* with presence_penalty=0.5,", run.output)


@pytest.mark.extended
def test_a_loop_that_one_row_of_the_dataset_names_is_compared_whole(tmp_path):
    """No setting shows it at start-up."""
    run = train(tmp_path, *with_one_loop(tmp_path, "editing"), f"{ACTOR}.shuffle=True", editing_loop=True)
    assert run.code != 0 and run.series("nvfp4/compared_share") == [1, 0.5], run.output
    assert re.search(r"step 3: alignment is strict, but .* in 8 of 128 trajectories,.* an edited context", run.output)


@pytest.mark.extended
def test_the_smooth_ratio_clips_less_and_keeps_the_gap_at_0(tmp_path):
    """Steps so small that the policy hardly moves, and a narrow clip range: what is clipped is rounding noise."""
    clip = (f"{ACTOR}.clip_ratio_{side}=0.003" for side in ("low", "high"))
    common = *clip, f"{ACTOR}.optim.lr=1e-6", f"{ACTOR}.ppo_mini_batch_size=4", "trainer.total_training_steps=3"
    own, smooth = (train(tmp_path / ratio, *common, f"--nvfp4=ratio={ratio}") for ratio in ("own", "auto"))
    for run in (own, smooth):
        assert run.code == 0, run.output
        assert set(run.series("nvfp4/logprob_gap_max") + run.series("nvfp4/clipped_first_update")) == {0}
    later = [mean(run.series("nvfp4/clipped_later_updates")) for run in (own, smooth)]
    print("clipped in later updates:", later)
    assert later[1] < later[0] / 2 and any(smooth.series("actor/ppo_kl"))
    assert set(smooth.series("nvfp4/ratio_passes")) == {1.5}
    assert smooth.series("actor/grad_norm") == pytest.approx(own.series("actor/grad_norm"), rel=0.5)


@pytest.mark.extended
def test_experts_alignment_replays_routes_and_leaves_a_gap_for_tis(tmp_path):
    options = "--nvfp4", "alignment=experts", "--nvfp4=preset=miles", "--nvfp4", "reference=bf16"
    options += ("--nvfp4=ratio=own",)
    settings = f"{ACTOR}.use_kl_loss=True", f"{ROLLOUT}.enable_rollout_routing_replay=True"
    run = train(
        tmp_path,
        *options,
        *settings,
        "trainer.total_training_steps=4",
        *UNCOMPILED,
        count_replays=True,
        skip_sync=1,
    )
    run.assert_trained(4)
    assert min(run.series("nvfp4/logprob_gap_mean")) > 0
    assert 1 not in run.series("rollout_corr/rollout_is_mean") and "alignment  experts" in run.output
    assert "ratio own" in run.output and not run.series("nvfp4/ratio_passes")
    # In a scoring pass the learner would choose nearly the same itself. Misplaced routes would agree by chance alone.
    shares = [float(share) for share in re.findall(r"REPLAYED, (\S+) as its own", run.log)]
    assert len(shares) >= 8 and 0.9 < mean(shares) < 1


@pytest.mark.extended
def test_ulysses_on_two_nodes_that_know_nothing_of_the_job(tmp_path):
    """With preset fast, and with bypass_mode, which must not report a gap of 0 that it has not measured."""
    bypass = "algorithm.rollout_correction.bypass_mode=True", "--nvfp4", "on_gap=warn", "trainer.total_training_steps=3"
    bypass += ("--nvfp4=preset=fast",)
    faults = {"corrupt_sampler": 1, "skip_sync": 2}
    with mock.patch.dict(os.environ, variables(tmp_path, **faults)):
        machine = quickstart_environment(tmp_path)
    assert not {job.VARIABLE, "VERL_ENGINE_VENDOR"} & machine.keys()
    with cluster(machine, [1, 1]) as address:
        ranks = f"+ray_kwargs.ray_init.address={address}", "trainer.nnodes=2"
        ranks += (f"{ROLLOUT}.tensor_model_parallel_size=1",)
        run = train(tmp_path, *bypass, *ranks, f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2", **faults)
    assert run.code == 0 and "NOTICED sampler" in run.log, run.output
    assert min(run.series("actor/grad_norm")) > 0 and set(run.series("nvfp4/sync_changed_fraction")) == {1}
    assert [gap > 0 for gap in run.series("nvfp4/logprob_gap_max")] == [False, True, False]
    assert "step 2: alignment is strict, but" in run.output and "step 2: after the last sync" in run.output
    reports = re.findall(r"nvfp4: (\w+ rank \d) runs spec (\w+)", run.log)
    workers = ["actor rank 0", "actor rank 1", "sampler rank 0", "sampler rank 0"]
    assert sorted(reports) == [
        (worker, ExecutionSpec.preset("fast", alignment="strict").fingerprint) for worker in workers
    ]


@pytest.mark.extended
def test_a_sampler_of_two_ranks(tmp_path):
    ranks = "trainer.n_gpus_per_node=2", "+ray_kwargs.ray_init.num_gpus=2", f"{ROLLOUT}.tensor_model_parallel_size=2"
    # No planted fault: after an error on both ranks, vLLM gives the second one to the next call.
    run = train(tmp_path, *ranks, f"{ACTOR}.shuffle=True", "trainer.total_training_steps=3", skip_sync=None)
    assert run.series("nvfp4/ratio_passes") == [1] * 3 and run.series("nvfp4/compared_share") == [1, 0.5, 0.5]
    assert run.code == 0 and run.series("nvfp4/sync_changed_fraction") == [1] * 3, run.output
    assert run.series("nvfp4/logprob_gap_max") == [0] * 3 and "sampler rank 1 runs spec" in run.log


BYPASS = "algorithm.rollout_correction.bypass_mode=True"
SEPARATE = [
    "+ray_kwargs.ray_init.num_gpus=3",
    "trainer.v1.separate_async.parameter_sync_step=2",
    f"{ROLLOUT}.nnodes=1",
    f"{ROLLOUT}.n_gpus_per_node=2",  # verl's nixl engine fails with one
    f"{ROLLOUT}.checkpoint_engine.backend=nixl",
    f"+{ROLLOUT}.checkpoint_engine.engine_kwargs.nixl.device=cpu",
]


@pytest.mark.extended
@pytest.mark.parametrize(("mode", "settings"), [("colocate_async", [BYPASS]), ("separate_async", SEPARATE)])
def test_the_asynchronous_trainers_run_clean_until_the_sampler_computes_something_else(tmp_path, mode, settings):
    """The sync after step 4 carries other weights than the learner's, which its checks cannot notice."""
    common = f"trainer.v1.trainer_mode={mode}", f"{ROLLOUT}.n=4", "trainer.total_training_steps=6"
    faults = {"skip_sync": 1, "copy_snapshots": True, "wrong_weights": 7 if mode == "separate_async" else 6}
    run = train(tmp_path, *common, f"{ROLLOUT}.top_p=0.95", *settings, **faults)
    assert "NOTICED learner" in run.log and "NOTICED sampler" in run.log, run.output
    assert run.series("nvfp4/logprob_gap_max") == [0] * 4 and min(run.series("nvfp4/compared_tokens")) > 0, run.output
    assert run.code != 0 and re.search(r"step 5: .* tokens with the learner's weights differ", run.output)
    assert (tmp_path / "checkpoints" / "global_step_5" / "nvfp4_gap.jsonl").exists()
    probed = run.series("nvfp4/probe_tokens")
    assert probed[0] == 0 < max(probed) and min(run.series("nvfp4/stale_gap_mean_age_1")) > 0
    assert set(run.series("nvfp4/stale_tokens_age_unknown")) == {0}
    assert min(run.series("actor/grad_norm")) > 0 and min(run.series("nvfp4/sync_changed_fraction")) >= 1 / 3
    assert "exactly 0" not in run.output and "LOOPS WholeResponses" in run.log
    assert "Submission gate barrier timed out" not in run.log
    assert not run.series("nvfp4/ratio_passes") and "ratio own" in run.output
    assert run.series("nvfp4/compared_share") == ([1, 0.5, 0.5, 0.5] if BYPASS in settings else [1] * 4)
