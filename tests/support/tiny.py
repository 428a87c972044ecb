"""Tiny random models of the real architectures."""

import pytest
import tokenizers
import torch
import transformers

from nvfp4_plugins.models.layout import auto_class

COMMON = {
    "vocab_size": 331,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
QWEN = {"num_experts": 6, "moe_intermediate_size": 32}
SHARED = {**QWEN, "shared_expert_intermediate_size": 80}
HYBRID = {
    **SHARED,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GROUPED = {
    "n_routed_experts": 6,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "num_key_value_heads": 4,
}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
GLM = {"head_dim": 24, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "attention_bias": True}
FAMILIES = {
    "qwen3_moe": {**QWEN, "head_dim": 32, "norm_topk_prob": True},
    "qwen3_5_moe_text": HYBRID,
    "qwen3_next": HYBRID,
    "qwen2_moe": SHARED,
    "mixtral": {"num_local_experts": 6},
    "olmoe": {"num_experts": 6, "clip_qkv": 2.0},
    "granitemoe": {"num_local_experts": 6, "attention_multiplier": 0.2, **GRANITE},
    "deepseek_v3": {**GROUPED, **LATENT},
    "glm4_moe": {**GROUPED, **GLM},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 16, "sliding_window": 4},
    "glm4_moe_lite": {**GROUPED, **LATENT, "routed_scaling_factor": 1.8},
}
STRICT_FAMILIES = ["qwen3_moe", "mixtral", "granitemoe", "qwen2_moe", "olmoe", "glm4_moe"]
LATENT_FAMILIES = ["deepseek_v3", "glm4_moe_lite"]
HYBRID_FAMILIES = ["qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text"]
DESCRIBED = [*STRICT_FAMILIES, *HYBRID_FAMILIES, *LATENT_FAMILIES, "gpt_oss"]
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
DEEPSEEK_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
DEEPSEEK_CODE = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModel": "modeling_deepseek.DeepseekV3Model",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}
QWEN3_30B_WIDTHS = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "initializer_range": 0.02,
    "max_position_embeddings": 40960,
}
QWEN35_35B_WIDTHS = {
    "hidden_size": 2048,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "initializer_range": 0.02,
    "max_position_embeddings": 262144,
}
GLM_45_AIR_WIDTHS = {
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "initializer_range": 0.02,
    "max_position_embeddings": 131072,
}
GLM_47_FLASH_WIDTHS = {
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "initializer_range": 0.02,
    "max_position_embeddings": 202752,
}
GPT_OSS_20B_WIDTHS = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "initializer_range": 0.02,
    "max_position_embeddings": 131072,
}


def tiny_config(family="qwen3_moe", **changes):
    if family == "qwen3_5_moe":
        text = {**COMMON, **HYBRID, "rope_parameters": dict(MROPE), **changes}
        tower = {**TOWER, "out_hidden_size": text["hidden_size"]}
        return transformers.Qwen3_5MoeConfig(text_config=text, vision_config=tower)
    return transformers.AutoConfig.for_model(family, **{**COMMON, **FAMILIES.get(family, {}), **changes})


def tiny_model(family="qwen3_moe", dtype=torch.bfloat16, device="cpu", **changes):
    if family == "granitemoe" and tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 15):
        pytest.skip("Granite's experts need transformers 5.15")
    with torch.device(device):
        model = auto_class(config := tiny_config(family, **changes)).from_config(config, dtype=dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1 or not parameter.any():  # norms, biases and some routers start out constant
                parameter += 0.1 * torch.randn_like(parameter)
        for module in model.modules():
            if hasattr(module, "A_log"):  # as they start out, the heads forget a token at once
                module.A_log.copy_(torch.linspace(-5, 0, len(module.A_log)))
            if hasattr(module, "sinks"):
                module.sinks.normal_()
            if hasattr(module, "gate_up_proj_bias"):  # so that the activation clamps some values
                module.gate_up_proj_bias[:, :4] += module.gate_up_proj_bias.new_tensor([10, 0, 0, -10])
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer += 0.1 * torch.randn_like(buffer)
    return model.eval()


def byte_tokenizer():
    alphabet = ["<pad>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
