"""The Megatron flags that `nvfp4 plan` prints, through verl's config, our refusals and Megatron's own checks."""

import json

import megatron_setup  # noqa: F401
import pytest
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron_engines import configured
from plans import deepseek_v3_config, make_job, qwen3_235b_config
from runs import ACTOR, MODEL
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.megatron.optimizer import init_megatron_optim_config

from nvfp4_plugins.learners.verl.job import VARIABLE
from nvfp4_plugins.planning.flags import verl_flags
from nvfp4_plugins.planning.layouts import stage_layers
from nvfp4_plugins.planning.search import evaluate
from nvfp4_plugins.planning.shape import Shape

SIZES = "tensor_model", "context", "pipeline_model", "expert_model"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "gpus", "horizon", "cpu_optimizer"),
    [
        (qwen3_235b_config, "128xH100", 20480, False),
        (qwen3_235b_config, "32xH100", 20480, True),
        (deepseek_v3_config, "256xH200", 8192, False),
        (deepseek_v3_config, "128xH200", 8192, False),  # with tensor parallelism
    ],
)
def test_the_flags_launch_what_was_planned(tmp_path, model, gpus, horizon, cpu_optimizer):
    (model := model()).save_pretrained(tmp_path)
    job, placement, outcome, _ = evaluate(make_job(Shape(model), gpus, work={"horizon": horizon}), [])
    layout, flags = job.layout, [flag for flag in verl_flags(job, placement) if not flag.startswith("--")]
    assert outcome and layout.cpu_optimizer == cpu_optimizer and flags[0] == "model_engine=megatron"
    mine = f"{MODEL}.path={tmp_path}", f"trainer.default_local_dir={tmp_path}/saved", f"{ACTOR}.use_kl_loss=True"
    config = configured(*mine, *flags[1:])
    validate_config(config, use_reference_policy=True, use_critic=False)
    plugins = json.loads(config.ray_kwargs.ray_init.runtime_env.env_vars[VARIABLE])["plugins"]
    assert plugins["nvfp4"]["spec"] == job.setting.spec.to_dict()

    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    assert (rollout.tensor_model_parallel_size, rollout.data_parallel_size) == placement.sampler
    assert rollout.expert_parallel_size == placement.sampler.gpus

    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    engine, sizes = actor.engine, [layout.tensor, layout.context, layout.pipeline, layout.expert]
    for role in (engine, config.actor_rollout_ref.ref.megatron):
        assert [role[f"{kind}_parallel_size"] for kind in SIZES] == sizes
    assert engine.use_distributed_optimizer and engine.param_offload == engine.optimizer_offload == placement.offload
    assert engine.sequence_parallel == (layout.tensor > 1)
    tokens = actor.ppo_max_token_len_per_gpu * layout.context  # of a micro-batch
    assert job.work.longest <= tokens == placement.pass_tokens * layout.sequence_ranks
    assert actor.ppo_mini_batch_size * job.work.samples % job.replicas == 0
    optimizer = init_megatron_optim_config(actor.optim)
    assert optimizer.optimizer_cpu_offload == cpu_optimizer == (optimizer.optimizer_offload_fraction == 1)

    megatron = TransformerConfig(
        num_layers=model.num_hidden_layers,
        hidden_size=model.hidden_size,
        num_attention_heads=model.num_attention_heads,
        num_query_groups=model.num_key_value_heads,
        num_moe_experts=job.shape.experts,
        add_bias_linear=False,
        pipeline_dtype=optimizer.params_dtype,
        sequence_parallel=engine.sequence_parallel,
        **{f"{kind}_parallel_size": engine[f"{kind}_parallel_size"] for kind in (*SIZES, "expert_tensor")},
        **engine.override_transformer_config,
    )
    built = [get_num_layers_to_build(megatron, pp_rank=rank) for rank in range(layout.pipeline)]
    assert built == stage_layers(model.num_hidden_layers, layout.pipeline) and megatron.recompute_granularity == "full"
