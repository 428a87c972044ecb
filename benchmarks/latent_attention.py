"""The kernels for GLM-4.7-Flash's latent attention, and for gpt-oss-20b's attention and experts, in microseconds."""

import argparse
import functools
import sys
import traceback

import gpu_lock
import torch
from results import save
from timing import fastest_attention, graph_microseconds, microseconds

from nvfp4_plugins import ExecutionSpec, experts, pack_experts
from nvfp4_plugins.operands import Clamp, ExpertExtras, KvCache, LatentRotation
from nvfp4_plugins.ops import strict
from nvfp4_plugins.ops.latent import latent_attention, paged_latent_attention
from nvfp4_plugins.ops.layout import transposed
from nvfp4_plugins.sequences import Sequences

GPU = torch.cuda.is_available()
DEVICE, PAGE, LAYERS = "cuda" if GPU else "cpu", 64, 4
BATCH, CONTEXTS, LENGTH, EXPERTS, WIDTH = (64, (1024, 4096), 8192, 32, 2880) if GPU else (2, (64,), 16, 4, 64)
"""On a CPU this is a rehearsal, which runs each call once at toy sizes."""


def randn(*shape, std=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, std).requires_grad_()


def one_sequence():
    starts = torch.tensor([0, LENGTH], dtype=torch.int32, device=DEVICE)
    return Sequences(starts, starts.diff(), starts[:1], LENGTH)


def both_passes(name, forward, leaves):
    out = forward()
    backward = functools.partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)
    yield f"{name}, forward", microseconds, forward
    yield f"{name}, backward", microseconds, backward


def decoding(name, step, *page_shape):
    """`step` takes a cache, slots and sequences. Each layer has a cache of its own, so that L2 holds none."""
    for context in CONTEXTS:
        table = torch.randperm(BATCH * context // PAGE, dtype=torch.int32, device=DEVICE).view(BATCH, -1)
        starts = torch.arange(BATCH + 1, dtype=torch.int32, device=DEVICE)
        batch, slots = Sequences(starts, starts.diff() * context, table, 1), table[:, -1].long() * PAGE + PAGE - 1
        caches = [randn(table.numel(), *page_shape).detach() for _ in range(LAYERS)]
        calls = [functools.partial(torch.no_grad()(step), cache, slots, batch) for cache in caches]
        yield f"{name}, decode at {context}", graph_microseconds, calls


def latent():
    q, latents, up, whole = randn(LENGTH, 20, 256), randn(LENGTH, 576), randn(20 * 448, 512, std=0.04), one_sequence()
    yield from both_passes(
        "latent attention", lambda: latent_attention(q, latents, up, whole, 1 / 16), (q, latents, up)
    )
    rotation, out = LatentRotation(*randn(2, BATCH, 32), True, randn(512), 1e-5), q.new_empty(BATCH, 20, 256)

    def step(*place):
        paged_latent_attention(q[:BATCH], latents[:BATCH], up, *place, 1 / 16, out, rotation)

    yield from decoding("latent attention", step, PAGE, 576)


def expanded_heads():
    heads = [randn(1, 20, LENGTH, 256) for _ in range(3)]
    expanded = functools.partial(torch.nn.functional.scaled_dot_product_attention, *heads, is_causal=True)
    yield from both_passes("torch's attention on expanded heads", expanded, heads)


def with_sinks(window):
    q, k, v, sinks = *(randn(LENGTH, heads, 64) for heads in (64, 8, 8)), randn(64)
    name, options, out = (
        f"attention with sinks, window {window}",
        {"window": window, "sinks": sinks},
        q.new_empty(BATCH, 64, 64),
    )
    forward = functools.partial(strict.attention, q, k, v, one_sequence(), 1 / 8, **options)
    yield from both_passes(name, forward, (q, k, v, sinks))

    def step(cache, *place):
        pages = KvCache(*cache.transpose(2, 3).unbind(1))
        strict.paged_attention(q[:BATCH], k[:BATCH], v[:BATCH], pages, *place, 1 / 8, out, **options)

    yield from decoding(name, step, 2, 8, PAGE, 64)


def clamped_experts():
    stored, down = (randn(EXPERTS, WIDTH, outputs, std=0.02) for outputs in (2 * WIDTH, WIDTH))
    hidden = randn(LENGTH, WIDTH)
    yield from both_passes("gate_up_proj's layout", lambda: transposed(stored, True), stored)
    gate_up = transposed(stored, True)
    extras = ExpertExtras(randn(EXPERTS, 2 * WIDTH), randn(EXPERTS, WIDTH), Clamp(1.702, 7.0))
    weights, index = randn(LENGTH, EXPERTS).detach().softmax(1).topk(4)
    inputs, layer = (hidden, index, weights), (gate_up, down, ExecutionSpec(), extras)
    yield from both_passes("experts", lambda: experts(*inputs, *layer), (hidden, gate_up, down, *extras[:2]))
    step = functools.partial(pack_experts(*layer), *(x[:BATCH].detach() for x in inputs))
    yield "experts, decode", graph_microseconds, [step]


def measure(part, results):
    """A part yields each figure's name, its timer, and the call or calls to time."""
    for name, timer, work in part:
        if GPU:
            results[name] = timer(work)
            print(f"{name:>56} {results[name]:8.1f}", flush=True)
            save("latent_attention", results)
        else:
            for call in work if isinstance(work, list) else [work]:
                call()
            print(f"{name:>56} ran")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    results, complete = {}, True
    with gpu_lock.exclusive(), fastest_attention():
        for part in (latent(), expanded_heads(), with_sinks(None), with_sinks(128), clamped_experts()):
            try:
                measure(part, results)
            except Exception:  # the other parts may still work
                traceback.print_exc()
                complete = False
    sys.exit(0 if complete else "some figures are missing")


if __name__ == "__main__":
    main()
