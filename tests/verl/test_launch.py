"""What the flag does to verl's real config, and what it refuses, before any model loads."""

import json
import random

import moonshot
import pandas
import pytest
import torch
from hydra import compose, initialize_config_module
from runs import ACTOR, ENGINE, MODEL, ROLLOUT
from tiny import tiny_config, tiny_model
from transformers import AutoConfig

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.learners.verl import driver, job, patch_points
from nvfp4_plugins.patch_points import missing_patch_points
from nvfp4_plugins.plugins.manager import split_command_line
from nvfp4_plugins.plugins.placement import cache_bytes

CORRECTION = "algorithm.rollout_correction"
SGLANG = f"+{ROLLOUT}.engine_kwargs.sglang"
ON_SGLANG = f"{ROLLOUT}.name=sglang"
ANNOUNCEMENT = "the gap is exactly 0"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
ROPE = {"rope_type": "default", "rope_theta": 1e6}


@pytest.fixture
def launch(tmp_path):
    def run(*arguments, **model):
        tiny_config(**model).save_pretrained(tmp_path / "model")
        base = [f"{MODEL}.path={tmp_path}/model", f"{ROLLOUT}.name=vllm", f"trainer.default_local_dir={tmp_path}/saved"]
        requests, overrides = split_command_line([*base, "--plugin", "nvfp4", *arguments])
        with initialize_config_module("verl.trainer.config", version_base=None):
            config = compose("ppo_trainer", overrides)
        driver.configure(config, requests, overrides)
        return config

    return run


def settings(config):
    return json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["plugins"]["nvfp4"]


@pytest.mark.parametrize("setting", [f"{CORRECTION}.bypass_mode=True", "trainer.v1.trainer_mode=separate_async"])
def test_the_smooth_ratio_is_refused_where_no_pass_would_serve_it(launch, capsys, setting):
    assert settings(launch())["ratio"] == "smooth" and settings(launch(setting))["ratio"] == "own"
    assert "ratio own, with 4 updates per rollout" in capsys.readouterr().out
    with pytest.raises(SettingError, match="ratio=smooth needs"):
        launch("--nvfp4=ratio=smooth", setting)


def test_a_tokenizer_that_needs_remote_code_must_be_trusted(launch, tmp_path):
    given = f"{MODEL}.tokenizer_path={moonshot.write_tokenizer(tmp_path)}"
    with pytest.raises(SettingError, match=f"wrong token ids: set {MODEL}.trust_remote_code=True"):
        launch(given)
    assert settings(launch(given, f"{MODEL}.trust_remote_code=True"))


def test_data_parallel_samplers_need_vllm_and_strict_alignment(launch):
    setting = f"{ROLLOUT}.data_parallel_size=2"
    assert launch(setting, "trainer.n_gpus_per_node=4").actor_rollout_ref.rollout.tensor_model_parallel_size == 2
    with pytest.raises(SettingError, match=f"{setting} needs strict alignment"):
        launch(setting, "--nvfp4=alignment=experts")
    with pytest.raises(SettingError, match=f"{setting}: .* or use vLLM"):
        launch(setting, ON_SGLANG)


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ([], 2),
        ([f"{ROLLOUT}.data_parallel_size=4", f"{ROLLOUT}.expert_parallel_size=8"], 8),
        (["trainer.v1.trainer_mode=colocate_async"], 2),
        ([f"{ROLLOUT}.expert_parallel_size=1"], 1),
        (["trainer.v1.trainer_mode=separate_async"], 1),
        ([f"{ENGINE}.tensor_parallel_size=4"], 1),
        ([ON_SGLANG], 1),
    ],
)
def test_only_a_rank_that_is_known_for_certain_gets_just_its_own_experts(launch, settings, ranks):
    config = launch(f"{ROLLOUT}.expert_parallel_size=2", *settings)
    assert json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["expert_ranks"] == ranks


def test_the_release_has_every_patch_point():
    assert missing_patch_points(patch_points.every()) == []


def test_defaults_are_changed_aloud_and_travel_in_the_config(launch, capsys):
    config = launch(
        f"{MODEL}.external_lib=json", f"+{MODEL}.override_config.rms_norm_eps=0.001", "trainer.n_gpus_per_node=1"
    )
    correction, rollout = config.algorithm.rollout_correction, config.actor_rollout_ref.rollout
    assert (correction.rollout_is, correction.rollout_is_threshold, rollout.tensor_model_parallel_size) == (
        "token",
        2,
        1,
    )
    assert config.actor_rollout_ref.model.external_lib == ["json", "nvfp4_plugins.learners.verl.engine"]
    assert ExecutionSpec.from_dict(settings(config)["spec"]) == ExecutionSpec(alignment="strict")
    assert rollout.engine_kwargs.vllm.hf_overrides.rms_norm_eps == 0.001
    said = capsys.readouterr().out
    for words in (
        "tensor_model_parallel_size=1 (was 2)",
        "rollout_is=token",
        "alignment strict",
        "W4A4 experts (preset default)",
        ANNOUNCEMENT,
        "ratio smooth",
    ):
        assert words in said


@pytest.mark.parametrize(
    ("choice", "level", "threshold"),
    [("rollout_is=sequence", "sequence", 2), ("rollout_is=null", None, 2), ("rollout_rs=token_k1", None, 2),
     ("bypass_mode=True", None, 2), ("rollout_is_threshold=5", "token", 5)],
)  # fmt: skip
def test_the_users_correction_wins(launch, choice, level, threshold):
    correction = launch(f"{CORRECTION}.{choice}").algorithm.rollout_correction
    assert (correction.rollout_is, correction.rollout_is_threshold) == (level, threshold)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--nvfp4=alignment=experts", f"{ROLLOUT}.top_p=0.9"],
        [f"{ROLLOUT}.top_k=1"],
        [f"{ROLLOUT}.logprobs_mode=raw_logprobs"],
        [f"{ENGINE}.logprobs_mode=raw_logprobs"],
        [ON_SGLANG, f"{SGLANG}.hicache_storage_backend=file"],
        [ON_SGLANG, f"{SGLANG}.preferred_sampling_params.min_p=0.1"],
        [ON_SGLANG, "+ray_kwargs.ray_init.runtime_env.env_vars.SGLANG_RETURN_ORIGINAL_LOGPROB=1"],
    ],
    ids=lambda arguments: arguments[-1].rpartition("=")[0][-40:],
)
def test_altered_rollouts_are_named_and_are_no_fault(launch, capsys, arguments):
    config, said = launch(*arguments), capsys.readouterr().out
    assert not settings(config)["guarded"] and config.algorithm.rollout_correction.rollout_is == "token"
    name = arguments[-1].lstrip("+").removeprefix("ray_kwargs.ray_init.runtime_env.env_vars.")
    assert name.removesuffix(".min_p=0.1") in said and ANNOUNCEMENT not in said


@pytest.mark.parametrize(
    ("arguments", "ages"),
    [
        (["skip.rollout_tq.enable=True"], "unknown"),
        ([f"+{ROLLOUT}.agent.agent_loop_manager_class=my.Manager", "skip.rollout.enable=True"], "unknown"),
        (["trainer.v1.sampler.custom_sampler.path=buffer.py"], "tracked"),
        (["+trainer.v1.sync.parameter_sync_step=2"], "tracked"),
    ],
)
def test_old_rollouts_are_named_and_the_run_is_still_guarded(launch, capsys, arguments, ages):
    config, said = launch(*arguments), capsys.readouterr().out
    planned = json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])
    assert settings(config)["guarded"] and (planned["ages"], planned["scoring"]) == (ages, "own")
    assert arguments[-1].lstrip("+") in said and ANNOUNCEMENT not in said


@pytest.mark.parametrize(
    "setting",
    [f"{ROLLOUT}.multi_turn.enable=True", f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
     f"{ROLLOUT}.agent.agent_loop_config_path=loops.yaml", f"+{ROLLOUT}.agent.agent_loop_manager_class=my.Manager"],
)  # fmt: skip
def test_an_agent_loop_is_named_and_scored_in_full(launch, capsys, setting):
    config, said = launch(setting), capsys.readouterr().out
    assert settings(config)["custom_loop"] and setting.lstrip("+") in said and ANNOUNCEMENT not in said
    assert json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["scoring"] == "own"


def test_truncation_is_shared_and_an_option_sets_verls_key(launch):
    config = launch(f"{ROLLOUT}.top_p=0.9", "--nvfp4=top_k=20")
    assert settings(config)["exact"] and settings(config)["truncation"] == [0, 20, 0.9]
    assert config.actor_rollout_ref.rollout.top_k == 20


def test_exact_speculation_keeps_the_gap_at_zero_and_other_kinds_are_refused(launch):
    ngram = f"{ENGINE}.speculative_config={{method:ngram,num_speculative_tokens:3}}"
    ours = ngram.replace("ngram", "custom_class,model:nvfp4_plugins.samplers.vllm.drafter.SuffixDrafter")
    assert settings(launch(ngram))["exact"] and settings(launch(ours))["exact"]
    for more, message in (("--nvfp4=alignment=experts", "needs strict"), ("--nvfp4=min_p=0.1", "min_p with")):
        with pytest.raises(SettingError, match=message):
            launch(ngram, more)
    with pytest.raises(SettingError, match="method=eagle: speculative decoding"):
        launch(ngram.replace("ngram", "eagle"))


def test_settings_that_leave_the_rollouts_as_they_are_keep_the_gap_at_zero(launch):
    overruled = f"{ROLLOUT}.logprobs_mode=raw_logprobs", f"{ENGINE}.logprobs_mode=processed_logprobs"
    unread = f"+{ROLLOUT}.repetition_penalty=1.1", f"{ROLLOUT}.do_sample=False", "skip.rollout.enable=True"
    others = "algorithm.filter_groups.enable=True", f"{ENGINE}.hf_overrides.use_cache=False"
    assert settings(launch(*overruled, *unread, *others))["exact"]


def test_multi_token_prediction_drafts_under_strict_in_vllm_if_the_model_has_the_layer(launch):
    training = f"{MODEL}.mtp.enable=True", f"{MODEL}.mtp.enable_train=True"
    drafting, own = (*training, f"{MODEL}.mtp.enable_rollout=True"), f"{ENGINE}.speculative_config"
    assert settings(launch(*training))["exact"] and settings(launch(drafting[2]))["exact"]
    for arguments, layers in ((drafting, 1), ([f"{own}.method=mtp"], 1), ([*drafting, f"{own}.model=released"], 0)):
        assert settings(launch(*arguments, family="glm4_moe", num_nextn_predict_layers=layers))["exact"]
    switch = f"^{MODEL}.mtp.enable_rollout=True"
    for more, family, layers, message in (
        ([], "qwen3_moe", 1, f"{switch} finds no MTP layer, as qwen3_moe is not one of"),
        ([], "deepseek_v3", 0, f"{switch} finds no MTP layer, as the model's config has no"),
        (["--nvfp4=alignment=experts"], "glm4_moe", 1, f"{switch} needs strict"),
        (["--nvfp4=min_p=0.1"], "glm4_moe", 1, "min_p with"),
        ([ON_SGLANG], "glm4_moe", 1, f"{switch}: speculative decoding .* use vLLM"),
        ([f"{MODEL}.mtp.method=eagle"], "glm4_moe", 1, f"{switch}: speculative decoding"),
        ([f"{own}.quantization=fp8"], "glm4_moe", 1, "speculative_config.quantization=fp8: speculative decoding"),
    ):
        with pytest.raises(SettingError, match=message):
            launch(*drafting, *more, family=family, num_nextn_predict_layers=layers)


def both_sides(config):
    """The entries of the learner's config as verl builds it, and of the sampler's as vLLM does."""
    from verl.utils.config import omega_conf_to_dataclass
    from vllm.config import ModelConfig

    model = config.actor_rollout_ref.model
    learner = omega_conf_to_dataclass({**model, "load_tokenizer": False}).hf_config
    overrides = driver.plain(config, f"{ROLLOUT}.engine_kwargs.vllm.hf_overrides")
    sampler = ModelConfig(model.path, hf_overrides=overrides, skip_tokenizer_init=True, max_model_len=64).hf_config
    return [{name: getattr(side, name) for name in CHANGES} for side in (learner, sampler)]


CHANGES = {
    "rope_parameters": ROPE | YARN,
    "rms_norm_eps": 1e-3,
    "num_experts_per_tok": 3,
    "norm_topk_prob": False,
    "max_position_embeddings": 2048,
}
MODEL_FILE = {"architectures": ["Qwen3MoeForCausalLM"], "rope_parameters": ROPE}


@pytest.mark.parametrize("seed", range(4))
def test_the_sampler_gets_the_learners_model_wherever_it_was_changed(launch, tmp_path, seed):
    chance, in_file, arguments = random.Random(seed), {}, []
    for name, value in CHANGES.items():
        if isinstance(value, dict) or chance.random() < 0.5:
            in_file[name] = value
        else:
            arguments.append(f"+{MODEL}.override_config.{name}={value}")
        # As the model cards give it: under its old name, and without rope_theta.
        repeated = {f"rope_scaling.{key}": x for key, x in YARN.items()} if isinstance(value, dict) else {name: value}
        if chance.random() < 0.5:
            arguments += [f"{ENGINE}.hf_overrides.{key}={x}" for key, x in repeated.items()]
    tiny_config(**MODEL_FILE | in_file).save_pretrained(tmp_path / "changed")
    config = launch(f"{MODEL}.hf_config_path={tmp_path}/changed", *arguments, **MODEL_FILE)
    assert both_sides(config) == [CHANGES, CHANGES] and settings(config)["exact"]
    config.actor_rollout_ref.rollout.engine_kwargs.vllm.hf_overrides = {}
    assert not any(value == CHANGES[name] for name, value in both_sides(config)[1].items())


def test_sglang_gets_the_learners_model_too(launch, tmp_path):
    tiny_config(rope_parameters=ROPE | YARN).save_pretrained(tmp_path / "long")
    repeated = f"{SGLANG}.json_model_override_args='{json.dumps({'rope_scaling': YARN})}'"
    config = launch(ON_SGLANG, repeated, f"{MODEL}.hf_config_path={tmp_path}/long", rope_parameters=ROPE)
    sampler = AutoConfig.from_pretrained(tmp_path / "model")
    sampler.update(json.loads(config.actor_rollout_ref.rollout.engine_kwargs.sglang.json_model_override_args))
    assert sampler.rope_parameters == ROPE | YARN
    with pytest.raises(SettingError, match=r"json_model_override_args.rope_scaling=.* another model .*hf_config_path"):
        launch(ON_SGLANG, repeated, rope_parameters=ROPE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"+{MODEL}.override_config.rope_scaling.factor=4"], r"rope_scaling=.* nested entry; .*hf_config_path"),
        ([f"+{MODEL}.override_config.rope_scaling=null"], "nested entry"),
        ([f"{ENGINE}.hf_overrides.nvfp4.version=1"], "choose the spec with --nvfp4"),
        ([f"{ENGINE}.hf-overrides.rms_norm_eps=0.001"], "hf-overrides would replace the plugin's hf_overrides"),
        ([ON_SGLANG, f"{SGLANG}.json_model_override_args=yarn"], "is not JSON"),
        ([ON_SGLANG, f"{SGLANG}.model_path=other"], "model_path=other: the sampler would run another model"),
        ([f"{MODEL}.hf_config_path=/no/such/folder"], "cannot read the config of .*hf_config_path=/no/such/folder"),
    ],
)
def test_changes_that_cannot_reach_both_sides_are_refused(launch, arguments, message):
    with pytest.raises(SettingError, match=message):
        launch(*arguments)


def test_training_keeps_the_spec_of_the_starting_model_or_names_the_change(launch, tmp_path, capsys):
    def spec(*arguments):
        return ExecutionSpec.from_dict(settings(launch(*arguments, nvfp4=record.make_record(miles)))["spec"])

    miles = ExecutionSpec.preset("miles", alignment="strict")
    tiny_config().save_pretrained(tmp_path / "unrecorded")
    assert spec() == spec(f"{MODEL}.hf_config_path={tmp_path}/unrecorded") == miles
    assert capsys.readouterr().out.count("this is the spec that the starting model records") == 2
    assert spec("--nvfp4=backward=original") == miles.replace(backward="original")
    assert "it has backward=dequantized against original now" in capsys.readouterr().out
    assert spec("--nvfp4=preset=default") == ExecutionSpec(alignment="strict")
    assert "it has weight_scale=expert against row" in capsys.readouterr().out
    assert spec(f"{ENGINE}.kv_cache_dtype=fp8") == miles.replace(kv_cache="int8")
    assert "it has kv_cache=bf16 against int8 now" in capsys.readouterr().out
    assert spec(f"{ENGINE}.block_size=16") == miles.replace(alignment="experts")
    assert "it has alignment=strict against experts now" in capsys.readouterr().out


FP8 = f"{ENGINE}.kv_cache_dtype=fp8"


@pytest.mark.parametrize(
    "arguments", [[FP8], [f"{ENGINE}.kv-cache-dtype=fp8_e5m2"], [ON_SGLANG, f"{SGLANG}.kv_cache_dtype=fp8_e4m3"]]
)
def test_an_fp8_cache_selects_the_8_bit_one_on_both_sides(launch, capsys, arguments):
    config, want = launch(*arguments), ExecutionSpec(alignment="strict", kv_cache="int8")
    engines, said = config.actor_rollout_ref.rollout.engine_kwargs, capsys.readouterr().out
    sampler = (
        json.loads(engines.sglang.json_model_override_args) if ON_SGLANG in arguments else engines.vllm.hf_overrides
    )
    assert ExecutionSpec.from_dict(settings(config)["spec"]) == record.read_record(sampler[record.KEY]) == want
    assert "selects kv_cache=int8" in said and ANNOUNCEMENT in said


def test_an_fp8_cache_overrules_neither_the_users_spec_nor_a_checkpoints(launch, tmp_path):
    (tmp_path / "spec.yaml").write_text("kv_cache: bf16")
    for option in ("kv_cache=bf16", f"spec={tmp_path}/spec.yaml"):
        with pytest.raises(SettingError, match="contradicts kv_cache=bf16"):
            launch(FP8, f"--nvfp4={option}")
    saved = tmp_path / "global_step_3"
    tiny_config(nvfp4=record.make_record(ExecutionSpec(alignment="strict"))).save_pretrained(
        saved / "actor/huggingface"
    )
    with pytest.raises(SettingError, match=r"cannot resume .* kv_cache=bf16 against int8"):
        launch(FP8, "trainer.resume_mode=resume_path", f"trainer.resume_from_path={saved}")


@pytest.mark.parametrize(
    ("arguments", "family"),
    [(["--nvfp4=alignment=experts"], "qwen3_moe"), ([f"{ENGINE}.block_size=16"], "qwen3_moe"), ([], "minimax_m2")],
)
def test_without_strict_an_fp8_cache_stays_the_engines_and_ours_is_refused(launch, capsys, arguments, family):
    for options in ([], ["--nvfp4=preset=fast", "--nvfp4=kv_cache=bf16"]):
        spec = ExecutionSpec.from_dict(settings(launch(FP8, *arguments, *options, family=family))["spec"])
        assert (spec.alignment, spec.kv_cache) == ("experts", "bf16")
        assert "kv_cache_dtype=fp8 stays the engine's own" in capsys.readouterr().out
    for option in ("kv_cache=int8", "preset=fast"):
        with pytest.raises(SettingError, match=r"needs strict alignment.* or set kv_cache=bf16"):
            launch(*arguments, f"--nvfp4={option}", family=family)


@pytest.mark.parametrize("setting", [f"{ENGINE}.kv_cache_dtype=nvfp4", f"{ROLLOUT}.enable_rollout_routing_replay=True"])
def test_auto_gives_way_and_strict_does_not(launch, capsys, setting):
    assert settings(launch(setting))["spec"]["alignment"] == "experts"
    assert f"strict is ruled out, as {setting.lstrip('+')}" in capsys.readouterr().out
    with pytest.raises(SettingError, match="strict cannot be met"):
        launch(setting, "--nvfp4", "alignment=strict")


@pytest.mark.parametrize(
    "setting",
    [
        f"{MODEL}.lora_rank=8",
        f"++{MODEL}.lora.rank=8",
        f"{MODEL}.use_liger=True",
        f"{ROLLOUT}.logprobs_mode=processed_logits",
        f"{ENGINE}.logprobs_mode=raw_logits",
        f"{ENGINE}.hf_overrides.rms_norm_eps=0.001",
        f"{ENGINE}.hf_config_path=other",
        f"{ENGINE}.disable_sliding_window=True",
        f"{ENGINE}.config=arguments.yaml",
        f"+{MODEL}.override_config.rope_theta=5.0",
        f"+{MODEL}.override_config.rms_norm_eps=small",
        f"{ROLLOUT}.dtype=float16",
        f"{ACTOR}.fsdp_config.dtype=float16",
        f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp16",
        f"{ROLLOUT}.checkpoint_engine.backend=mooncake",
        f"{ROLLOUT}.checkpoint_engine.backend=kimi_ckpt_engine",
        f"{ROLLOUT}.checkpoint_engine.backend=delta_sharded",
        f"{ENGINE}.data_parallel_size=2",
        f"{ENGINE}.pipeline_parallel_size=2",
        f"{ENGINE}.worker_extension_cls=mine.Extension",
        f"{ROLLOUT}.quantization=fp8",
        f"{ROLLOUT}.name=trtllm",
        f"{ACTOR}.strategy=veomni",
        "trainer.use_v1=False",
    ],
)
def test_unsupported_settings_are_named_in_one_line(launch, setting):
    with pytest.raises(SettingError) as refusal:
        launch(setting)
    assert str(refusal.value).startswith(setting.lstrip("+")) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "model", "message"),
    [
        (["--nvfp4", "presets=miles"], {}, "unknown --nvfp4 key 'presets'; did you mean 'preset'"),
        (["--nvfp4", "on_gap=ignore"], {}, "not one of stop, warn"),
        (["--nvfp4", "preset=miles", "+kv_cache=int8"], {}, "would not reach the plugin: write --nvfp4 kv_cache=int8"),
        (["++nvfp4.preset=fast"], {}, "would not reach the plugin: write --nvfp4 preset=fast"),
        ([f"{MODEL}.path=/no/such/model"], {}, "there is no such folder: check the path"),
        (["--nvfp4", "miles"], {}, "takes KEY=VALUE"),
        (["--plugin", "nvpf4"], {}, "unknown plugin 'nvpf4'; did you mean 'nvfp4'"),
        ([], {"quantization_config": {"quant_method": "fp8"}}, "already quantized"),
        ([], {"moe_intermediate_size": 40}, "multiple of 16"),
        ([], {"family": "qwen3"}, "no layer to convert"),
    ],
)
def test_bad_options_and_models(launch, arguments, model, message):
    with pytest.raises(SettingError, match=message):
        launch(*arguments, **model)


# The tiny model's weights take 0.23 MB, and its KV cache 512 bytes per token: 2.1 MB for its context of 4,096.
@pytest.mark.parametrize(
    ("arguments", "memory", "ranks", "reason"),
    [
        ([], 3_000_000, 1, ""),
        ([], 200_000, 2, "the sampler has"),
        ([], 2_000_000, 2, "a request of 4,096 tokens"),
        ([f"{ROLLOUT}.max_model_len=1024"], 2_000_000, 1, ""),
        ([f"{ROLLOUT}.max_model_len=1024", f"{ENGINE}.max_model_len=4000"], 2_000_000, 2, "a request of 4,000 tokens"),
        ([ON_SGLANG], 2_000_000, 1, ""),
        (["--nvfp4=kv_cache=int8"], 2_000_000, 1, ""),
        ([f"{ENGINE}.kv_cache_memory_bytes=1500000"], 3_000_000, 2, "the KV cache is limited"),
        ([], None, 2, "the driver sees no GPU"),
        (["trainer.n_gpus_per_node=1"], None, 1, ""),
        ([f"{ROLLOUT}.tensor_model_parallel_size=2"], 3_000_000, 2, ""),
        ([f"{ENGINE}.tensor_parallel_size=2"], 3_000_000, 2, ""),
        ([f"{ROLLOUT}.expert_parallel_size=2"], 3_000_000, 2, ""),
    ],
)
def test_the_sampler_moves_to_one_gpu_only_unasked_and_where_it_fits(
    launch, monkeypatch, capsys, arguments, memory, ranks, reason
):
    monkeypatch.setattr("nvfp4_plugins.learners.verl.launch.gpu_memory", lambda share: memory)
    config, said = launch(*arguments, max_position_embeddings=4096), capsys.readouterr().out
    assert config.actor_rollout_ref.rollout.tensor_model_parallel_size == ranks and settings(config)["exact"]
    assert reason in said and ("tensor parallel size stays 2" in said) == bool(reason)


def test_weights_that_exceed_the_samplers_memory_are_refused(launch, monkeypatch):
    monkeypatch.setattr("nvfp4_plugins.learners.verl.launch.gpu_memory", lambda share: int(share * 1e6))
    assert settings(launch())
    with pytest.raises(SettingError, match="or its tensor parallel size"):
        launch(f"{ENGINE}.gpu_memory_utilization=0.01")


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "qwen3_next"])
def test_the_size_of_the_kv_cache_is_that_of_transformers(family):
    model = tiny_model(family)
    layers = model(torch.arange(7)[None], use_cache=True).past_key_values.layers
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers if getattr(layer, "keys", None) is not None)
    assert cache_bytes(model.config, 7) == held > 0


def test_ranks_that_do_not_divide_with_the_heads_are_refused(launch):
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8}
    assert settings(launch(f"{ROLLOUT}.tensor_model_parallel_size=4", **heads))["exact"]
    with pytest.raises(SettingError, match="3 ranks cannot share 24 attention heads and 8 KV heads"):
        launch(f"{ROLLOUT}.tensor_model_parallel_size=3", **heads)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_allow_list_that_hides_the_method_is_refused(launch, monkeypatch, engine):
    monkeypatch.setenv(f"{engine.upper()}_PLUGINS", "other")
    with pytest.raises(SettingError, match=r"PLUGINS=other: .* add nvfp4_plugins to it"):
        launch(f"{ROLLOUT}.name={engine}")


def test_replay_is_refused_with_sglang(launch):
    with pytest.raises(SettingError, match="cannot read this SGLang's routes"):
        launch(f"{ROLLOUT}.name=sglang", f"{ROLLOUT}.enable_rollout_routing_replay=True")


def test_resuming_under_another_spec_is_refused_unless_asked_for(launch, tmp_path):
    folder = tmp_path / "saved" / "global_step_3" / "actor" / "huggingface"
    tiny_config().save_pretrained(folder)
    (tmp_path / "saved" / "latest_checkpointed_iteration.txt").write_text("3")
    with pytest.raises(SettingError, match="trained without the plugin"):
        launch()
    tiny_config(nvfp4=record.make_record(ExecutionSpec.preset("w4a16", alignment="strict"))).save_pretrained(folder)
    with pytest.raises(SettingError, match="activation_scale=none against row"):
        launch()
    assert settings(launch("--nvfp4", "preset=w4a16"))["spec"]["activation_scale"] == "none"
    assert settings(launch("--nvfp4", "allow_spec_change=true"))["spec"]["activation_scale"] == "row"


@pytest.mark.parametrize(
    ("arguments", "scoring"),
    [
        ([], "skipped"),
        ([f"{ACTOR}.ppo_epochs=2"], "skipped"),
        ([f"{ROLLOUT}.top_p=0.9"], "skipped"),
        (["--nvfp4", "on_gap=warn"], "own"),
        (["trainer.v1.trainer_mode=colocate_async"], "own"),
        (["--nvfp4", "alignment=experts"], "own"),
        ([f"{CORRECTION}.bypass_mode=True"], "bypassed"),
    ],
)
def test_the_scoring_pass_is_skipped_only_where_any_gap_stops_the_run(launch, arguments, scoring):
    config = launch(*arguments)
    assert json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["scoring"] == scoring


def test_extreme_ratios_stay_finite_under_the_correction_that_we_switch_on(launch):
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

    correction = launch().algorithm.rollout_correction
    learner = torch.tensor([[1000.0, -1000.0, 0.0, 1000.0]], requires_grad=True)
    weights = compute_rollout_correction_and_rejection_mask(
        learner, torch.zeros(1, 4), torch.tensor([[1, 1, 1, 0]]), correction.rollout_is, correction.rollout_is_threshold
    )[0].batch["rollout_is_weights"]
    assert weights[0].tolist() == pytest.approx([2, 0, 1, 0], abs=1e-6) and not weights.requires_grad


def test_qwen3_5_is_strict_unless_the_launch_has_images_or_ulysses(launch, tmp_path, capsys):
    def alignment(images, *arguments):
        pandas.DataFrame({"prompt": ["a", "b"], "images": images}).to_parquet(file := tmp_path / "prompts.parquet")
        return settings(launch(f"data.train_files=[{file}]", *arguments, family="qwen3_5_moe"))["spec"]["alignment"]

    assert alignment([[], None]) == "strict"
    assert alignment([[], [{"path": "cat.png"}]]) == "experts"
    assert "strict is ruled out, as data.train_files has images in" in capsys.readouterr().out
    assert alignment([[], []], f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2") == "experts"
    assert "ulysses_sequence_parallel_size=2 (set it to 1)" in capsys.readouterr().out
