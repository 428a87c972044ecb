"""The settings in the config.json of released models, in the older fields that those files use, with fewer layers."""

import json

import transformers
from tiny import DEEPSEEK_CODE, GLM_47_FLASH_WIDTHS, GPT_OSS_20B_WIDTHS

from nvfp4_plugins.models.remote_code import drop_remote_code

_YARN = {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
_DEEPSEEK = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": DEEPSEEK_CODE,
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {**_YARN, "factor": 40, "beta_fast": 32, "beta_slow": 1},
    "ep_size": 1,
    "aux_loss_alpha": 0.001,
    "seq_aux": True,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_UNGROUPED = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
RELEASES = {
    "DeepSeek-V3": _DEEPSEEK,
    "Kimi-K2": {
        **_DEEPSEEK,
        **_UNGROUPED,
        "model_type": "kimi_k2",
        "vocab_size": 163840,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "n_routed_experts": 384,
        "routed_scaling_factor": 2.827,
        "max_position_embeddings": 131072,
        "rope_theta": 50000.0,
        "rope_scaling": {**_YARN, "factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0},
    },
    "Moonlight": {
        **{key: value for key, value in _DEEPSEEK.items() if key != "rope_scaling"},
        **_UNGROUPED,
        "vocab_size": 163840,
        "max_position_embeddings": 8192,
        "hidden_size": 2048,
        "intermediate_size": 11264,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 6,
        "routed_scaling_factor": 2.446,
        "rms_norm_eps": 1e-5,
        "rope_theta": 50000.0,
    },
    "GLM-4.7-Flash": {
        **GLM_47_FLASH_WIDTHS,
        **_UNGROUPED,
        "model_type": "glm4_moe_lite",
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "num_hidden_layers": 4,
        "num_nextn_predict_layers": 1,
        "vocab_size": 154880,
        "routed_scaling_factor": 1.8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "rope_theta": 1000000,
        "rope_scaling": None,
        "topk_method": "noaux_tc",
    },
    "gpt-oss-20b": {
        **GPT_OSS_20B_WIDTHS,
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "experts_per_token": 4,
        "initial_context_length": 4096,
        "swiglu_limit": 7.0,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    },
}


def write_config(folder, release):
    (folder / "config.json").write_text(json.dumps(RELEASES[release]))
    return folder


def learners_config(release):
    """As a learner reads the config."""
    drop_remote_code(entries := json.loads(json.dumps(RELEASES[release])))
    return transformers.AutoConfig.for_model(**entries)
