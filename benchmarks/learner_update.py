"""One whole update of 8 layers: scoring, backward pass with recompute, and AdamW."""

import argparse
import gc
import time
from statistics import median

import gpu_lock
import torch
from qwen3 import make_model
from results import save
from torch.nn.attention import SDPBackend, sdpa_kernel

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.models import strict

ARMS = {"stock": None, "experts": ExecutionSpec(alignment="experts"), "strict": ExecutionSpec(alignment="strict")}
"""In the order in which one model can be converted."""
SHAPES = "8x2048", "2x8192", "1x32768"


def update(model, optimizer, ids):
    labels = ids.roll(-1, 1)
    if strict.is_installed(model):
        loss = -strict.score(model, labels, 1.0, input_ids=ids)[0].mean()
    else:
        loss = torch.nn.functional.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), labels.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def milliseconds(*arguments):
    torch.cuda.synchronize()
    start = time.perf_counter()
    update(*arguments)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def measure(arms, shapes):
    torch.manual_seed(0)
    model = make_model(8).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer, results = torch.optim.AdamW(model.parameters(), 1e-6, fused=True), {shape: {} for shape in shapes}
    for name in (name for name in ARMS if name in arms):
        if ARMS[name]:
            convert(model, ARMS[name])
        for shape, row in results.items():
            ids = torch.randint(model.config.vocab_size, tuple(map(int, shape.split("x"))), device=model.device)
            update(model, optimizer, ids)
            torch.cuda.reset_peak_memory_stats()
            taken = median(milliseconds(model, optimizer, ids) for _ in range(3))
            row[name] = {"ms": taken, "peak GiB": torch.cuda.max_memory_allocated() / 2**30}
            speed = f"{row['stock']['ms'] / taken:.2f}x" if "stock" in row else ""
            print(f"{name:>8} {shape:>8} {taken:8.1f} ms {row[name]['peak GiB']:6.1f} GiB  {speed}", flush=True)
            save("learner_update", results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="SEQUENCESxLENGTH")
    arguments = parser.parse_args()
    # cuDNN's is the fastest attention that PyTorch has on Hopper. Only some releases choose it by themselves.
    fastest = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with gpu_lock.exclusive(), sdpa_kernel(fastest, set_priority=True):
        measure(arguments.arms, arguments.shapes)
        gc.collect()
        torch.cuda.empty_cache()  # before the next holder of the lock needs the memory


if __name__ == "__main__":
    main()
