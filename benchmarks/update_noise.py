"""What one tiny optimizer step does to PPO's and GSPO's ratios on Granite, for the table in docs/alignment.md."""

import argparse
import json

import numpy as np
import torch
from granite_gaps import MODEL
from results import FOLDER
from transformers import AutoModelForCausalLM, AutoTokenizer

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.diagnosis.learner import Learner
from nvfp4_plugins.models.loading import default_device
from nvfp4_plugins.prompts.files import BUILT_IN
from nvfp4_plugins.samplers.frozen import Sample

# The arithmetic that the ratio comes from. None is transformers' own model.
ARMS = {
    "BF16": None,
    "unquantized experts": ExecutionSpec().unquantized(),
    "4-bit weights, BF16 activations": ExecutionSpec(activation_scale="none"),
    "W4A4": ExecutionSpec(),
}
PPO, GSPO = (0.8, 1.28), (1 - 3e-4, 1 + 4e-4)


def draw(path, sequences, tokens):
    """From the unquantized model, in FP32, which a CPU runs fastest."""
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(default_device())
    # A system message takes the place of Granite's long default one.
    system = {"role": "system", "content": "Be precise."}
    chats = [[system, {"role": "user", "content": BUILT_IN[i % len(BUILT_IN)]}] for i in range(sequences)]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    responses = model.generate(**batch.to(model.device), do_sample=True, top_k=0, **lengths)[:, -tokens:]
    prompts = (ids[mask.bool()] for ids, mask in zip(batch["input_ids"], batch["attention_mask"]))
    return [Sample(prompt.tolist(), response.tolist(), []) for prompt, response in zip(prompts, responses)]


def score(learner, samples):
    scores = {}
    for name, spec in ARMS.items():
        learner.use(spec)
        scores[name] = learner.score(samples, 1.0, name).reshape(len(samples), -1)
        print(f"scored with {name}", flush=True)
    return scores


def summary(log_ratios, clip_range):
    ratios, (low, high) = np.exp(log_ratios), clip_range
    outside = int(((ratios < low) | (ratios > high)).sum())
    return f"{outside} of {ratios.size} ({outside / ratios.size:.1%}) | {np.abs(log_ratios).mean():.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--sequences", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--step", type=float, default=1e-6)
    arguments = parser.parse_args()
    samples, learner = draw(arguments.model, arguments.sequences, arguments.tokens), Learner(arguments.model)
    before = score(learner, samples)
    learner.take_step(arguments.step, seed=0)
    moved = {name: after - before[name] for name, after in score(learner, samples).items()}
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "update-noise.json").write_text(json.dumps({name: x.tolist() for name, x in moved.items()}))
    print("| Ratio from | Tokens outside PPO's range | Mean size | Sequences outside GSPO's range | Mean size |")
    for name, log_ratios in moved.items():
        print(f"| {name} | {summary(log_ratios, PPO)} | {summary(log_ratios.mean(1), GSPO)} |")


if __name__ == "__main__":
    main()
