"""What the flag does to verl's real Megatron config, and what it refuses, before any model loads."""

import json
import re

import megatron_setup  # noqa: F401
import pytest
from megatron_engines import configured
from runs import ACTOR, MODEL, ROLLOUT
from tiny import QWEN3_30B_WIDTHS, QWEN35_35B_WIDTHS, tiny_config

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.learners.megatron import patch_points as megatron_patch_points
from nvfp4_plugins.learners.megatron.settings import override_features
from nvfp4_plugins.learners.verl import checkpoints, driver, job, patch_points
from nvfp4_plugins.patch_points import missing_patch_points
from nvfp4_plugins.plugins.nvfp4 import Nvfp4
from recipes import launch_of, with_and_without_upstream

ENGINE, REF = f"{ACTOR}.megatron", "actor_rollout_ref.ref.megatron"
OVERRIDE = f"{ENGINE}.override_transformer_config"


@pytest.fixture
def launch(tmp_path):
    tiny_config().save_pretrained(tmp_path / "tiny")
    base = f"{MODEL}.path={tmp_path}/tiny", f"trainer.default_local_dir={tmp_path}/saved"
    return lambda *arguments: configured(*base, *arguments)


def alignment(config):
    plugins = json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[job.VARIABLE])["plugins"]
    return plugins["nvfp4"]["spec"]["alignment"]


def test_the_releases_have_every_patch_point():
    assert missing_patch_points(patch_points.MEGATRON + megatron_patch_points.CORE + megatron_patch_points.BRIDGE) == []


def test_alignment_is_strict(launch, capsys):
    config = launch(f"+{MODEL}.override_config.rms_norm_eps=0.001")
    assert alignment(config) == "strict" and config.algorithm.rollout_correction.rollout_is == "token"
    assert "nvfp4_plugins.learners.verl.megatron" in config.actor_rollout_ref.model.external_lib
    assert "the gap is exactly 0" in capsys.readouterr().out
    # Megatron-Bridge ignores that override, so the sampler must too.
    assert "rms_norm_eps" not in config.actor_rollout_ref.rollout.engine_kwargs.vllm.hf_overrides
    sizes = {"tensor_model": 2, "context": 2, "pipeline_model": 2, "expert_model": 2, "expert_tensor": 1}
    assert alignment(launch(*(f"{ENGINE}.{kind}_parallel_size={size}" for kind, size in sizes.items()))) == "strict"


@pytest.mark.parametrize(
    "settings",
    [
        [f"{ENGINE}.router_replay.mode=R2"],
        [f"{MODEL}.mtp.enable=True"],
        [f"+{OVERRIDE}.hidden_dropout=0.1"],
        [f"+{OVERRIDE}.moe_router_load_balancing_type=sinkhorn"],
        [f"+{OVERRIDE}.mscale_all_dim=0.7"],
        [f"{ENGINE}.sequence_parallel=False", f"{ENGINE}.tensor_model_parallel_size=2"],
        [f"{ENGINE}.tensor_model_parallel_size=2", f"{ENGINE}.context_parallel_size=4"],
        [f"{REF}.tensor_model_parallel_size=8", f"{ACTOR}.use_kl_loss=True"],
    ],
    ids=lambda settings: settings[0].rpartition(".")[2],
)
def test_what_rules_strict_out_is_named(launch, capsys, settings):
    whole = (f"{engine}.expert_tensor_parallel_size=1" for engine in (ENGINE, REF))
    assert alignment(launch(*whole, *settings)) == "experts"
    assert f"strict is ruled out, as {settings[0].lstrip('+')}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "changes", "name"), [("mixtral", {}, "mixtral"), ("deepseek_v3", {"q_lora_rank": None}, "q_lora_rank")]
)
def test_a_model_that_is_not_bound_is_named(launch, tmp_path, family, changes, name):
    tiny_config(family, **changes).save_pretrained(tmp_path / "tiny")
    with pytest.raises(SettingError, match=f"strict cannot be met, as {ACTOR}.strategy=megatron with {name}"):
        launch("--nvfp4=alignment=strict")


@pytest.mark.parametrize(
    "setting",
    [
        f"{ENGINE}.expert_tensor_parallel_size=2",
        f"{ENGINE}.dtype=float16",
        f"{ENGINE}.vanilla_mbridge=True",
        f"{ENGINE}.use_megatron_fsdp=True",
        f"{ENGINE}.qat.enable=True",
        f"+{OVERRIDE}.fp8=e4m3",
        f"+{OVERRIDE}.fp4=e2m1",
        f"+{OVERRIDE}.add_bias_linear=True",
        f"+{OVERRIDE}.moe_expert_capacity_factor=1.0",
        f"+{OVERRIDE}.delay_wgrad_compute=True",
        f"{MODEL}.lora.rank=8",
        f"{ROLLOUT}.enable_rollout_routing_replay=True",
    ],
)
def test_refusals_name_the_setting_and_the_remedy(launch, setting):
    with pytest.raises(SettingError, match=rf"^{re.escape(setting.lstrip('+'))}: .*; .*(set|remove) "):
        launch(setting)


@pytest.mark.parametrize(
    "setting", [f"+{OVERRIDE}.rotary_base=5000", f"+{ROLLOUT}.engine_kwargs.vllm.hf_overrides.rms_norm_eps=0.001"]
)
def test_a_change_to_one_sides_model_is_named(launch, capsys, setting):
    launch()
    assert "distribution differ" not in capsys.readouterr().out
    launch(setting)
    assert re.search(rf"{re.escape(setting.lstrip('+'))} .* distribution differ", capsys.readouterr().out)


@pytest.mark.parametrize(
    "name",
    ["rotary_base", "beta_fast", "no_rope_freq", "qk_l2_norm", "layernorm_zero_centered_gamma",
     "apply_residual_connection_post_layernorm", "share_embeddings_and_output_weights"],
)  # fmt: skip
def test_strict_ignores_no_override_of_the_architecture(name):
    assert "blocks_strict" in {feature.kind for feature in override_features({name: 1}, "")}
    assert not list(override_features({"apply_rope_fusion": True, "persist_layer_norm": True}, ""))


def test_tensor_parallelism_must_leave_the_experts_whole(launch):
    with pytest.raises(SettingError, match=r"expert_tensor_parallel_size=4: .* set it to 1"):
        launch(f"{ENGINE}.tensor_model_parallel_size=4")
    launch(f"{ENGINE}.tensor_model_parallel_size=4", f"{ENGINE}.expert_tensor_parallel_size=1")


def test_the_reference_policy_is_checked_if_there_is_one(launch):
    launch(f"{REF}.expert_tensor_parallel_size=2")
    with pytest.raises(SettingError, match=rf"{REF}.expert_tensor_parallel_size=2"):
        launch(f"{REF}.expert_tensor_parallel_size=2", f"{ACTOR}.use_kl_loss=True")


def test_a_change_to_the_reference_model_alone_is_named(launch, capsys):
    with_kl, warning = f"{ACTOR}.use_kl_loss=True", "makes the reference model differ"
    own = f"{REF}.override_transformer_config={{rotary_base:5000}}"
    assert alignment(launch(own)) == "strict"
    launch(with_kl, f"+{OVERRIDE}.rotary_base=5000")  # the reference model follows the actor
    assert warning not in capsys.readouterr().out
    with pytest.raises(SettingError, match=rf"^{REF}.*rotary_base=5000: .* ignore it; .*reference=bf16"):
        launch(with_kl, own)
    assert alignment(launch(with_kl, own, "--nvfp4=reference=bf16")) == "strict"
    assert re.search(rf"{REF}.*rotary_base=5000 .* {warning}", capsys.readouterr().out)
    launch(with_kl, "actor_rollout_ref.ref.strategy=fsdp2", f"+{MODEL}.override_config.rms_norm_eps=0.001")
    assert re.search(rf"rms_norm_eps=0.001, which only FSDP .* {warning}", capsys.readouterr().out)


def test_a_plugin_that_would_have_no_effect_is_refused(launch, monkeypatch):
    monkeypatch.delattr(Nvfp4, "replace_experts")
    with pytest.raises(SettingError, match="--plugin nvfp4 changes transformers models only"):
        launch()


def test_resuming_reads_the_record_where_megatron_keeps_it(launch, tmp_path):
    spec = ExecutionSpec.preset("miles", alignment="strict")
    folder = tmp_path / "saved/global_step_3/actor/model/huggingface"
    tiny_config(**{record.KEY: record.make_record(spec)}).save_pretrained(folder)
    (tmp_path / "saved/latest_checkpointed_iteration.txt").write_text("3")
    launch("--nvfp4=preset=miles")
    with pytest.raises(SettingError, match=r"cannot resume .* weight_scale=expert against row"):
        launch()
    with pytest.raises(SettingError, match="would resume it in BF16"):
        checkpoints.check_without_flag(launch("--nvfp4=preset=miles"))


RECIPES = {
    "./verl_megatron.sh": {**QWEN3_30B_WIDTHS},
    "./verl_megatron_235b.sh": {**QWEN3_30B_WIDTHS, "num_attention_heads": 64},
    "./verl_megatron_deepseek.sh": {"family": "deepseek_v3", "num_attention_heads": 128, "num_key_value_heads": 128},
    "./verl_megatron_qwen3_5.sh": {"family": "qwen3_5_moe", **QWEN35_35B_WIDTHS},
}


@with_and_without_upstream
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_recipes_resolve_to_strict(tmp_path, upstream, recipe):
    from hydra import compose, initialize_config_module
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    from nvfp4_plugins.plugins.manager import split_command_line

    tiny_config(**RECIPES[recipe]).save_pretrained(model := tmp_path / "own")
    arguments, _ = launch_of([recipe, "algorithm.adv_estimator=grpo"], tmp_path, upstream, MODEL_PATH=str(model))
    requests, overrides = split_command_line(arguments[2:])
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides)
    driver.configure(config, requests, overrides)
    validate_config(config, config.actor_rollout_ref.actor.use_kl_loss, False)
    omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    assert alignment(config) == "strict" and config.actor_rollout_ref.actor.megatron.tensor_model_parallel_size > 1
