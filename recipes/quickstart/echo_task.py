"""The quickstart's task: given a digit, repeat it. A random model scores about 0.07."""

import json
import string

DIGITS = string.digits
TOKENS = ["<pad>", "<|im_end|>", "\n", "?", *DIGITS]  # verl looks for Qwen's end token and newline


def compute_score(solution_str, ground_truth, **unused):
    """verl's reward function: the share of the answer's first four characters that are right."""
    return solution_str[:4].count(ground_truth) / 4


def write_prompts(path, count=1024):
    with path.open("w") as file:
        for index in range(count):
            digit = DIGITS[index % len(DIGITS)]
            row = {
                "data_source": "echo",
                "prompt": [{"role": "user", "content": digit}],
                "reward_model": {"style": "rule", "ground_truth": digit},
                "extra_info": {"index": index},
            }
            print(json.dumps(row), file=file)


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    characters = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, []))
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, pad_token=TOKENS[0], eos_token=TOKENS[1])
    tokenizer.chat_template = "{% for m in messages %}?{{ m.content * 3 }}{% endfor %}"
    tokenizer.save_pretrained(folder)


def write_model(folder):
    """A random Qwen3-MoE. Its vocabulary is padded beyond the tokenizer's, as the real one's is."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    config = Qwen3MoeConfig(
        vocab_size=32,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        norm_topk_prob=True,
        max_position_embeddings=128,
        pad_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
