"""megatron-core's real `GPTModel` with a transformers model's weights, without verl or Megatron-Bridge."""

import megatron_setup  # noqa: F401
import torch
from helpers import DEVICE
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron_layers import layer_spec

from nvfp4_plugins import experts
from nvfp4_plugins.decoder.blocks import Attention, DeltaNet, LatentAttention, Moe
from nvfp4_plugins.decoder.families import describe
from nvfp4_plugins.learners.megatron import strict
from nvfp4_plugins.plugins.hookspecs import Strict


def transformer_config(config, **changes):
    body = describe(config).body
    attention, moe = [*body.mixers(Attention), *body.mixers(LatentAttention)][0], body.layers[-1].mlp
    fields = {
        "num_layers": len(body.layers),
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": getattr(config, "intermediate_size", None),
        "num_attention_heads": attention.heads,
        "num_moe_experts": moe.experts.count,
        "moe_layer_freq": [int(isinstance(layer.mlp, Moe)) for layer in body.layers],
        "moe_router_topk": moe.router.top_k,
        "moe_router_score_function": moe.router.scoring,
        "moe_router_enable_expert_bias": moe.router.bias is not None,
        "moe_ffn_hidden_size": moe.experts.inner,
        "moe_shared_expert_intermediate_size": moe.shared and moe.shared.gate.outputs,
        "moe_shared_expert_gate": moe.shared_gate is not None,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
        "expert_tensor_parallel_size": 1,
        "sequence_parallel": changes.get("tensor_model_parallel_size", 1) > 1,
        "normalization": "RMSNorm",
        "activation_func": torch.nn.functional.silu,
        **dict.fromkeys(["gated_linear_unit", "bf16", "variable_seq_lengths", "deallocate_pipeline_outputs"], True),
        **dict.fromkeys(["add_bias_linear", "moe_grouped_gemm", "perform_initialization", "batch_p2p_comm"], False),
        **dict.fromkeys(["hidden_dropout", "attention_dropout"], 0.0),
        **dict.fromkeys(["params_dtype", "pipeline_dtype"], torch.bfloat16),
    }
    if isinstance(attention, LatentAttention):
        fields |= {name: getattr(config, name) for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
        fields |= {"qk_head_dim": attention.plain_size, "qk_pos_emb_head_dim": attention.rotated_size}
        return MLATransformerConfig(**fields | changes, qk_layernorm=True, rope_type="rope")
    fields |= {
        "num_query_groups": attention.kv_heads,
        "kv_channels": attention.head_size,
        "qk_layernorm": attention.q_norm is not None,
        "add_qkv_bias": attention.q.bias,
        "attention_output_gate": attention.gated,
    }
    if body.mixers(DeltaNet):
        sizes = ["conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads"]
        fields |= {f"linear_{name}": getattr(config, f"linear_{name}") for name in sizes}
        pattern = [int(isinstance(layer.attention, DeltaNet)) for layer in body.layers]
        fields |= {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": pattern}
    return TransformerConfig(**fields | changes)


def gpt_model(twin, config, spec=layer_spec):
    """This rank's stage, with the weights of `twin`."""
    model = GPTModel(
        config,
        spec(config),
        twin.config.vocab_size,
        512,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=twin.config.tie_word_embeddings,
        position_embedding_type="rope",
    )
    wrapped, state = Float16Module(config, model.to(DEVICE)), twin.state_dict()
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("expert_bias"):
            tensor.data = shard(model, twin.config, state, name).clone()
        elif isinstance(tensor, torch.nn.Parameter):
            tensor.data.copy_(shard(model, twin.config, state, name) - int(name.endswith("out_norm.weight")))
    return wrapped


def install(chunk, config, spec):
    def run(index, *tensors, **options):
        return experts(*tensors, spec.for_layer(index, config.num_hidden_layers), **options)

    strict.install([chunk], describe(config), Strict(run, spec))


def _own(tensor, dim=0):
    group = parallel_state.get_tensor_model_parallel_group()
    return tensor.chunk(group.size(), dim)[group.rank()]


def shard(model, config, state, name):
    """What this rank holds as `name`, of tensors with transformers' names. It serves weights and gradients alike."""
    if not name.startswith("decoder.layers."):
        if "final_layernorm" in name:
            return state["model.norm.weight"]
        return _own(state["lm_head.weight" if "output_layer" in name else "model.embed_tokens.weight"])
    _, _, place, name = name.split(".", 3)
    layer = model.decoder.layers[int(place)]
    prefix = f"model.layers.{layer.layer_number - 1}."
    state = {
        key.removeprefix(prefix).replace("shared_expert.", "shared_experts."): value
        for key, value in state.items()
        if key.startswith(prefix)
    }
    if ".experts." in name:
        index = int(name.split(".")[3] if "local_experts" in name else name.rpartition("weight")[2])
        whole = state["mlp.experts.gate_up_proj" if "fc1" in name else "mlp.experts.down_proj"]
        return whole[layer.mlp.local_expert_indices[index]]
    if config.model_type in ("deepseek_v3", "glm4_moe_lite") and (part := _LATENT.get(name.partition(".")[2])):
        whole = state[f"self_attn.{part}.weight"]
        # Transformer Engine leaves the linears that compress whole on every rank.
        return whole if layer.get_parameter(name).shape == whole.shape else _own(whole)
    if name in _WHOLE:
        return state[_WHOLE[name]]
    path, kind = name.rsplit(".", 2)[0], name.rpartition(".")[2]
    if "linear_fc1" in name:
        return torch.cat([_own(state[f"{path}.{part}_proj.weight"]) for part in ("gate", "up")])
    if "linear_fc2" in name:
        return _own(state[f"{path}.down_proj.weight"], 1)
    if "linear_proj" in name:
        return _own(state["self_attn.o_proj.weight"], 1)
    if "linear_qkv" in name:
        return _own(_fused_heads(config, *(state[f"self_attn.{part}_proj.{kind}"] for part in "qkv")))
    return _delta_net_shard(config, state, name.removeprefix("self_attention."))


_LATENT = {
    "linear_q_down_proj.weight": "q_a_proj",
    **{f"linear_{x}_up_proj.weight": f"{x}_b_proj" for x in ("q", "kv")},
    **{f"linear_{x}_up_proj.layer_norm_weight": f"{x}_a_layernorm" for x in ("q", "kv")},
    **{f"{x}_layernorm.weight": f"{x}_a_layernorm" for x in ("q", "kv")},
    "linear_kv_down_proj.weight": "kv_a_proj_with_mqa",
}
_WHOLE = {
    **dict.fromkeys(
        ["input_layernorm.weight", *(f"self_attention.{x}.layer_norm_weight" for x in ("linear_qkv", "in_proj"))],
        "input_layernorm.weight",
    ),
    **dict.fromkeys(
        ["pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"], "post_attention_layernorm.weight"
    ),
    **{f"self_attention.{x}_layernorm.weight": f"self_attn.{x}_norm.weight" for x in "qk"},
    "self_attention.out_norm.weight": "linear_attn.norm.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}


def _fused_heads(config, q, k, v):
    rows, groups = [], config.num_key_value_heads
    for queries, key, value in zip(q.chunk(groups), k.chunk(groups), v.chunk(groups)):
        heads = queries.split(len(key))
        gated = len(heads) * groups > config.num_attention_heads
        rows += [*(heads[0::2] + heads[1::2] if gated else heads), key, value]
    return torch.cat(rows)


def _delta_net_shard(config, state, name):
    groups = config.linear_num_key_heads
    keys, values = groups * config.linear_key_head_dim, config.linear_num_value_heads * config.linear_value_head_dim
    get = {key.removeprefix("linear_attn."): value for key, value in state.items()}.get
    if name == "conv1d.weight":
        return torch.cat([*map(_own, get(name).split([keys, keys, values]))])
    if name != "in_proj.weight":
        return _own(get(name), int(name == "out_proj.weight"))
    if config.model_type == "qwen3_next":
        sizes = [size // groups for size in (keys, keys, values, values)]
        wide = zip(*(group.split(sizes) for group in get("in_proj_qkvz.weight").chunk(groups)))
        narrow = zip(*(group.chunk(2) for group in get("in_proj_ba.weight").chunk(groups)))
        parts = [*map(torch.cat, [*wide, *narrow])]
    else:
        parts = [*get("in_proj_qkv.weight").split([keys, keys, values]), *(get(f"in_proj_{x}.weight") for x in "zba")]
    return torch.cat([*map(_own, parts)])
