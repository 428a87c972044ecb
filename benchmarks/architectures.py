"""The published models whose shapes the benchmarks take, and tiny forms of them to rehearse on a CPU."""

import qwen3
import transformers

DEFAULT = "Qwen3-30B-A3B"
LAYERS = {DEFAULT: 48, "Qwen3.5-35B-A3B": 40, "GLM-4.7-Flash": 47, "gpt-oss-20b": 24}
_TOY = {"vocab_size": 256, "hidden_size": 128, "num_attention_heads": 2, "num_experts_per_tok": 2}
_NO_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}


def _qwen3_5(layers, toy):
    """transformers' defaults are this model's widths. No benchmark runs the vision tower, so that is small."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
    kinds = ["full_attention" if n % 4 == 3 or n == layers - 1 < 3 else "linear_attention" for n in range(layers)]
    text = {"num_hidden_layers": layers, "layer_types": kinds, "max_position_embeddings": 262144, **_NO_TOKENS}
    text["rope_parameters"] = rope | {"mrope_section": [2, 1, 1] if toy else [11, 11, 10]}
    if toy:
        text |= qwen3.TOY | {"shared_expert_intermediate_size": 128, "linear_num_key_heads": 1}
        text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    tower = {
        "depth": 1,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": 128 if toy else 2048,
    }
    text |= {"mamba_ssm_dtype": "float32", "dtype": "bfloat16"}
    names = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "dtype": "bfloat16"}
    return transformers.Qwen3_5MoeConfig(text_config=text, vision_config=tower, **names)


def _glm(layers, toy):
    """transformers' defaults are this model's widths. vLLM reads the other entries."""
    entries = {"first_k_dense_replace": 1, "topk_method": "noaux_tc", "rope_theta": 1e6, **_NO_TOKENS}
    if toy:
        entries |= _TOY | {"num_key_value_heads": 2, "n_routed_experts": 4, "q_lora_rank": 128, "kv_lora_rank": 48}
        entries |= {"intermediate_size": 128, "moe_intermediate_size": 128}
        entries |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}
    names = {"architectures": ["Glm4MoeLiteForCausalLM"], "dtype": "bfloat16"}
    return transformers.Glm4MoeLiteConfig(num_hidden_layers=layers, **entries, **names)


def _gpt_oss(layers, toy):
    """transformers' defaults are gpt-oss-120b's, which has more layers and experts."""
    entries = {"num_local_experts": 32, **_NO_TOKENS}
    if toy:
        entries |= _TOY | {"num_key_value_heads": 1, "num_local_experts": 4, "head_dim": 32, "intermediate_size": 128}
    names = {"architectures": ["GptOssForCausalLM"], "dtype": "bfloat16"}
    return transformers.GptOssConfig(num_hidden_layers=layers, **entries, **names)


def make_config(model, layers=None, toy=False):
    """By default with all of its layers."""
    layers = layers or LAYERS[model]
    if model == DEFAULT:
        return qwen3.make_config(layers, **qwen3.TOY if toy else {})
    return {"Qwen3.5-35B-A3B": _qwen3_5, "GLM-4.7-Flash": _glm, "gpt-oss-20b": _gpt_oss}[model](layers, toy)


def expert_shape(config):
    """The number of a layer's routed experts, their width and their intermediate size."""
    text = config.get_text_config().to_dict()
    count = next(text[name] for name in ("num_experts", "n_routed_experts", "num_local_experts") if name in text)
    return count, text["hidden_size"], text.get("moe_intermediate_size") or text["intermediate_size"]
