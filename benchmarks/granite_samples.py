"""Samples groups of responses from Granite 3.1 1B-A400M on one CPU core, as real text for `draft_acceptance.py`.

The weights are the released BF16 ones, held in FP16. The arithmetic is FP32 and the KV cache is BF16. The forward pass
is spelled out to use PyTorch's FP16 matmul for x86, which needs no BF16 instructions. `--check` compares it with
transformers', from which it differs by the cache's rounding.
"""

import argparse
import functools
import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from results import save
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EMBEDDING = "model.embed_tokens.weight"
GROWTH = 64
"""A cache grows by this many tokens at a time."""
MATHS = " Reason step by step, check your result, and put the final answer in \\boxed{}."
CODE = " Explain your approach, then give the code and a few tests."
PROMPTS = {
    "maths": [
        "A bakery sells rolls in bags of 6 for $4 and singly for $0.90. Mia needs 45 rolls and has a coupon "
        "for 15% off. What is the least that she can pay?" + MATHS,
        "Find all real x with x^2 - 7x + 10 = 2|x - 5|, and give their sum." + MATHS,
        "How many integers from 1 to 500 are divisible by 3 or by 7, but not by 5?" + MATHS,
        "A triangle has sides of 13, 14 and 15. Find the radius of its inscribed circle." + MATHS,
    ],
    "code": [
        "Write a Python function merge(intervals) that merges overlapping closed intervals and returns them sorted."
        + CODE,
        "Write a Python function that returns the length of the longest substring without a repeated character." + CODE,
        "Write a Python function fewest_coins(coins, amount) that returns -1 if the amount cannot be paid." + CODE,
        "Write a Python function that counts the islands of 1s in a grid, where cells touch by their sides." + CODE,
    ],
}


@functools.cache
def _buffer(shape):
    return torch.empty(shape)


def linear(weight):
    # A new FP32 copy of each weight would leave gigabytes of holes between the packed ones.
    packed = torch.ops.quantized.linear_prepack_fp16(_buffer(weight.shape).copy_(weight), None)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed)


class Granite:
    def __init__(self, folder):
        self.config = json.loads(Path(folder, "config.json").read_text())
        stored = load_file(Path(folder, "model.safetensors"))
        self.weights = {name: weight.float() for name, weight in stored.items() if weight.dim() == 1}
        self.linears = {name: linear(weight) for name, weight in stored.items() if weight.dim() == 2}
        self.experts = {name: list(map(linear, weight)) for name, weight in stored.items() if weight.dim() == 3}
        self.embedding = stored[EMBEDDING].clone()
        _buffer.cache_clear()
        self.width = self.config["hidden_size"] // self.config["num_attention_heads"]

    def cache(self, length):
        shape = self.config["num_hidden_layers"], 2, self.config["num_key_value_heads"], length, self.width
        return torch.empty(shape, dtype=torch.bfloat16)

    def _norm(self, x, name):
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config["rms_norm_eps"])

    def _attention(self, x, layer, spans, angles):
        name = f"model.layers.{layer}.self_attn"
        q, k, v = (self.linears[f"{name}.{part}_proj.weight"](x).view(len(x), -1, self.width) for part in "qkv")
        q, k = (
            y * angles.cos() + torch.cat([-y.chunk(2, -1)[1], y.chunk(2, -1)[0]], -1) * angles.sin() for y in (q, k)
        )
        q, new, row = q * self.config["attention_multiplier"], torch.stack([k, v]).transpose(1, 2), 0
        for cache, start, end in spans:
            rows = slice(row, row := row + end - start)
            cache[layer, :, :, start:end] = new[:, :, rows]
            keys, values = cache[layer, :, :, :end].float()
            scores = q[rows].transpose(0, 1).reshape(len(keys), -1, self.width) @ keys.mT
            if end - start > 1:
                scores += torch.full((end - start, end), -torch.inf).triu(start + 1).repeat(q.shape[1] // len(keys), 1)
            q[rows] = (scores.softmax(-1) @ values).view(-1, end - start, self.width).transpose(0, 1)
        return self.linears[f"{name}.o_proj.weight"](q.flatten(1))

    def _experts(self, x, layer):
        name = f"model.layers.{layer}.block_sparse_moe"
        scores, chosen = self.linears[f"{name}.router.layer.weight"](x).topk(self.config["num_experts_per_tok"])
        shares, total = scores.softmax(-1), torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            gate, up = self.experts[f"{name}.input_linear.weight"][expert](x[rows]).chunk(2, -1)
            down = self.experts[f"{name}.output_linear.weight"][expert](functional.silu(gate) * up)
            total.index_add_(0, rows, down * shares[rows, slots, None])
        return total

    def __call__(self, tokens, spans):
        """Returns the logits after each span, which is a cache with the start and the end of its new tokens."""
        config = self.config
        positions = torch.cat([torch.arange(start, end) for _, start, end in spans])
        rates = config["rope_theta"] ** -(torch.arange(0, self.width, 2) / self.width)
        angles = positions[:, None, None] * rates.repeat(2)
        x, residual = self.embedding[tokens].float() * config["embedding_multiplier"], config["residual_multiplier"]
        for layer in range(config["num_hidden_layers"]):
            name = f"model.layers.{layer}"
            x = x + residual * self._attention(self._norm(x, f"{name}.input_layernorm"), layer, spans, angles)
            x = x + residual * self._experts(self._norm(x, f"{name}.post_attention_layernorm"), layer)
        last = torch.tensor([end - start for _, start, end in spans]).cumsum(0) - 1
        return self.linears[EMBEDDING](self._norm(x[last], "model.norm")) / config["logits_scaling"]


def sample(model, prompts, samples, limit):
    """Yields the responses to each prompt as they grow. They are drawn at temperature 1 from the whole vocabulary."""
    spans = [(model.cache(len(prompt)), 0, len(prompt)) for prompt in prompts]
    logits = model([token for prompt in prompts for token in prompt], spans).repeat_interleave(samples, 0)
    groups = [[[] for _ in range(samples)] for _ in prompts]
    running = [
        [response, cache, length] for group, (cache, _, length) in zip(groups, spans, strict=True) for response in group
    ]
    for step in range(limit):
        for (response, *_), token in zip(running, torch.multinomial(logits.softmax(-1), 1).tolist(), strict=True):
            response.extend(token)
        running = [entry for entry in running if entry[0][-1] != model.config["eos_token_id"]]
        if not running or step == limit - 1:
            break
        if step % GROWTH == 0:
            for entry in running:
                entry[1] = functional.pad(entry[1], (0, 0, 0, GROWTH))
        spans = [(cache, length + step, length + step + 1) for _, cache, length in running]
        logits = model([response[-1] for response, *_ in running], spans)
        if step % 16 == 0:
            print(f"token {step}: {len(running)} responses are running", flush=True)
            yield groups
    yield groups


def check(model, folder, prompt):
    cache, end = model.cache(len(prompt)), len(prompt)
    model(prompt[:-1], [(cache, 0, end - 1)])
    ours = model(prompt[-1:], [(cache, end - 1, end)])[0].softmax(-1)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = reference(torch.tensor([prompt])).logits[0, -1].softmax(-1)
    print(f"total variation from transformers in FP32: {(ours - theirs).abs().sum() / 2:.4f}")


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8, help="per prompt")
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    tokenizer, model = AutoTokenizer.from_pretrained(folder), Granite(folder)
    # A system message takes the place of Granite's default one, which has today's date.
    system = {"role": "system", "content": "Be precise."}
    kinds, texts = zip(*((kind, text) for kind, texts in PROMPTS.items() for text in texts), strict=True)
    chats = [[system, {"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    if arguments.check:
        return check(model, folder, prompts[0])
    for groups in sample(model, prompts, arguments.samples, arguments.max_tokens):
        rows = zip(kinds, prompts, groups, strict=True)
        save("granite-samples", [{"kind": kind, "prompt": prompt, "responses": group} for kind, prompt, group in rows])
    print(tokenizer.decode(groups[0][0]))


if __name__ == "__main__":
    main()
