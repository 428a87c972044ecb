"""One whole update of 8 layers on 8 x 2,048 tokens: scoring, backward pass with recompute, and AdamW."""

import functools

import torch
from qwen3 import make_model
from results import save
from timing import microseconds

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.models import strict

ARMS = {"stock BF16": None, "experts": ExecutionSpec(alignment="experts"), "strict": ExecutionSpec(alignment="strict")}


def update(model, optimizer, ids):
    labels = ids.roll(-1, 1)
    if strict.is_installed(model):
        loss = -strict.score(model, labels, 1.0, input_ids=ids)[0].mean()
    else:
        loss = torch.nn.functional.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), labels.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def main():
    torch.manual_seed(0)
    model = make_model(8).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(model.config.vocab_size, (8, 2048), device="cuda")
    step = functools.partial(update, model, torch.optim.AdamW(model.parameters(), 1e-6, fused=True), ids)
    results = {}
    for name, spec in ARMS.items():
        if spec:
            convert(model, spec)
        step()
        torch.cuda.reset_peak_memory_stats()
        results[name] = {"ms": microseconds(step, 1500) / 1e3, "peak GiB": torch.cuda.max_memory_allocated() / 2**30}
        print(f"{name:>12}  {results[name]['ms']:6.1f} ms  {results[name]['peak GiB']:5.1f} GiB", flush=True)
    save("learner_update", results)


if __name__ == "__main__":
    main()
