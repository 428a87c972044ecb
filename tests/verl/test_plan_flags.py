"""The flags that `nvfp4 plan` prints, through verl's own parser, validation and trainer classes."""

import json
import shlex

import pytest
from hydra import compose, initialize_config_module
from plans import FAST, make_job, qwen3, qwen3_config
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMReplica

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.cli import main
from nvfp4_plugins.learners.verl import driver, job
from nvfp4_plugins.planning import report
from nvfp4_plugins.planning.flags import verl_flags
from nvfp4_plugins.planning.memory import placements
from nvfp4_plugins.planning.samplers import MAX_SEQUENCES
from nvfp4_plugins.plugins.manager import split_command_line

STRICT = ExecutionSpec(alignment="strict")
RECORDED = STRICT.replace(four_over_six=True)
LONG = "--horizon 20480"  # which fits only with Ulysses
MILES = ExecutionSpec.preset("miles", backward="original", bf16_last_layers=0.25, alignment="strict")


@pytest.mark.parametrize(
    ("knobs", "mode", "learners", "samplers", "spec"),
    [
        ("--gpus 8xH100 --off-policy 0 --precision nvfp4", "sync", 8, 0, STRICT),
        (f"--gpus 8xH100 --off-policy 0 --precision nvfp4 --nvfp4 preset=fast {LONG}", "sync", 8, 0, FAST),
        ("--gpus 8xH100 --off-policy 0 --nvfp4 ratio=own", "sync", 8, 0, RECORDED),
        ("--gpus 8xH100 --off-policy 2 --sampler-gpus 0 --nvfp4 preset=default", "colocate_async", 8, 0, STRICT),
        ("--gpus 8xH200 --off-policy 3 --sampler-gpus 0 --precision bf16", "colocate_async", 8, 0, None),
        ("--gpus 7xB200 --off-policy 1 --sampler-gpus 3 --precision bf16", "separate_async", 4, 3, None),
        (
            "--gpus 40xH100 --off-policy 4 --sampler-gpus 24 --precision nvfp4 --nvfp4 preset=miles "
            "--backward original --bf16-last-layers 0.25 --learner fsdp2",
            *("separate_async", 16, 24, MILES),
        ),
    ],
)
def test_verl_takes_the_flags(tmp_path, capsys, monkeypatch, knobs, mode, learners, samplers, spec):
    # The cases without a precision plan for a model that records a spec.
    recorded = {} if "--precision" in knobs else {record.KEY: record.make_record(RECORDED.replace(alignment="experts"))}
    qwen3_config(**recorded).save_pretrained(tmp_path)
    plans, as_text = [], report.as_text
    monkeypatch.setattr(report, "as_text", lambda plan: plans.append(plan) or as_text(plan))
    work = "--batch=48 --sync-interval=3 --samples=4 --prompt-length=4096 --horizon=2000"
    assert main(["plan", str(tmp_path), *work.split(), *knobs.split()]) == 0
    setting, placement = plans[0].choice.job.setting, plans[0].choice.placement
    flags = shlex.split(capsys.readouterr().out.rpartition("\n\n")[2].replace("\\\n", ""))
    mine = f"actor_rollout_ref.model.path={tmp_path}", "algorithm.adv_estimator=grpo", "trainer.resume_mode=disable"
    requests, overrides = split_command_line([*mine, *flags])
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides)
    assert bool(requests) == bool(spec)
    if spec:
        driver.configure(config, requests, overrides)
        settings = json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["plugins"]["nvfp4"]
        assert settings["spec"] == spec.to_dict()
        assert (settings["ratio"] == "smooth") == (setting.can_smooth and setting.ratio == "auto")
        assert settings["exact"] == (mode == "sync")  # which is when the plan counts no scoring pass
    validate_config(config, use_reference_policy=False, use_critic=False)
    trainer, rollout = get_trainer_cls(mode)(config), omega_conf_to_dataclass(config.actor_rollout_ref.rollout)

    assert (trainer.trainer_mode, config.actor_rollout_ref.actor.ppo_mini_batch_size) == (mode, 16)
    actor = config.actor_rollout_ref.actor
    assert (config.data.train_batch_size, rollout.n, actor.ppo_epochs, actor.strategy) == (48, 4, 1, "fsdp2")
    assert (config.data.max_prompt_length, rollout.prompt_length) == (4096, 4096)
    horizon, ulysses = 20480 if LONG in knobs else 2000, plans[0].choice.job.layout.context
    assert (rollout.response_length, rollout.max_model_len) == (horizon, 4096 + horizon)
    assert rollout.max_num_seqs == MAX_SEQUENCES and (ulysses > 1 or LONG not in knobs)
    assert omega_conf_to_dataclass(actor).engine.ulysses_sequence_parallel_size == ulysses
    assert config.actor_rollout_ref.ref.ulysses_sequence_parallel_size == ulysses
    assert ulysses * actor.ppo_max_token_len_per_gpu >= rollout.max_model_len
    assert actor.ppo_max_token_len_per_gpu == rollout.log_prob_max_token_len_per_gpu == placement.pass_tokens
    assert actor.fsdp_config.param_offload == actor.fsdp_config.optimizer_offload == placement.offload
    sampler = placement.sampler
    assert (rollout.tensor_model_parallel_size, rollout.data_parallel_size) == sampler
    assert rollout.expert_parallel_size == (sampler.gpus if spec or sampler.data > 1 else 1)
    if spec:
        paired = json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["expert_ranks"]
        assert paired == (1 if samplers else sampler.gpus)
    assert rollout.gpu_memory_utilization == placement.sampler_share
    assert config.actor_rollout_ref.model.enable_gradient_checkpointing and rollout.max_num_batched_tokens == 8192
    assert mode == "sync" or config.trainer.v1[mode].num_warmup_batches == setting.ahead
    assert config.trainer.nnodes * config.trainer.n_gpus_per_node == learners
    assert rollout.nnodes * rollout.n_gpus_per_node == samplers
    assert 16 * rollout.n % (learners // ulysses) == 0  # which verl asserts only in the first update
    assert learners % sampler.gpus == samplers % sampler.gpus == 0
    if limit := int(knobs.split()[3]):
        # A prompt of step 1 that is still running holds up the trainer once it is as old as the limit.
        buffer = trainer.replay_buffer
        buffer.running_keys["train"].add("slow")
        buffer.prompt_global_steps["train"]["slow"] = 1
        proceeds = [buffer._has_enough_samples(1 + age, "train", 1, {"other"}) for age in (limit - 1, limit)]
        assert proceeds == [True, False]


@pytest.mark.parametrize(("spec", "sampler"), [(STRICT, (4, 2)), (STRICT, (1, 16)), (STRICT, (8, 1)), (None, (2, 8))])
def test_verl_builds_the_planned_sampler(tmp_path, spec, sampler):
    qwen3_config().save_pretrained(tmp_path)
    planned = make_job(qwen3(), "32xH100", spec)
    (placement,) = (each for each in placements(planned) if each.sampler == sampler)
    requests, overrides = split_command_line(
        [f"actor_rollout_ref.model.path={tmp_path}", *verl_flags(planned, placement)]
    )
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides)
    gpus = placement.sampler.gpus
    if spec:
        driver.configure(config, requests, overrides)
        assert json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["expert_ranks"] == gpus
    validate_config(config, use_reference_policy=False, use_critic=False)
    replica = vLLMReplica(0, config.actor_rollout_ref.rollout, None, config.trainer.n_gpus_per_node)
    assert (replica.config.tensor_model_parallel_size, replica.config.data_parallel_size) == sampler
    assert replica.world_size == replica.config.expert_parallel_size == 8 * replica.nnodes == gpus
