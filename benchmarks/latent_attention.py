"""The kernels for GLM-4.7-Flash's latent attention, and for gpt-oss-20b's attention and experts, in microseconds."""

import argparse
import functools

import gpu_lock
import torch
from results import save
from timing import graph_microseconds, microseconds

from nvfp4_plugins import ExecutionSpec, experts, pack_experts
from nvfp4_plugins.operands import Clamp, ExpertExtras, KvCache, LatentRotation
from nvfp4_plugins.ops import strict
from nvfp4_plugins.ops.latent import latent_attention, paged_latent_attention
from nvfp4_plugins.ops.layout import transposed
from nvfp4_plugins.sequences import Sequences

BATCH, CONTEXTS, LENGTH, PAGE, LAYERS = 64, (1024, 4096), 8192, 64, 4


def randn(*shape, std=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, std).requires_grad_()


def one_sequence():
    starts = torch.tensor([0, LENGTH], dtype=torch.int32, device="cuda")
    return Sequences(starts, starts.diff(), starts[:1], LENGTH)


def both_passes(name, forward, leaves):
    out = forward()
    backward = functools.partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)
    yield f"{name}, forward", microseconds(forward)
    yield f"{name}, backward", microseconds(backward)


@torch.no_grad()
def decoding(name, step, *page_shape):
    """`step` takes a cache, slots and sequences. Each layer has a cache of its own, so that L2 holds none."""
    for context in CONTEXTS:
        table = torch.randperm(BATCH * context // PAGE, dtype=torch.int32, device="cuda").view(BATCH, -1)
        starts = torch.arange(BATCH + 1, dtype=torch.int32, device="cuda")
        batch, slots = Sequences(starts, starts.diff() * context, table, 1), table[:, -1].long() * PAGE + PAGE - 1
        caches = [randn(table.numel(), *page_shape).detach() for _ in range(LAYERS)]
        calls = [functools.partial(step, cache, slots, batch) for cache in caches]
        yield f"{name}, decode at {context}", graph_microseconds(calls)


def latent():
    q, latents, up, whole = randn(LENGTH, 20, 256), randn(LENGTH, 576), randn(20 * 448, 512, std=0.04), one_sequence()
    yield from both_passes(
        "latent attention", lambda: latent_attention(q, latents, up, whole, 1 / 16), (q, latents, up)
    )
    heads = [randn(1, 20, LENGTH, 256) for _ in range(3)]
    expanded = functools.partial(torch.nn.functional.scaled_dot_product_attention, *heads, is_causal=True)
    yield from both_passes("torch's attention on expanded heads", expanded, heads)
    rotation, out = LatentRotation(*randn(2, BATCH, 32), True, randn(512), 1e-5), q.new_empty(BATCH, 20, 256)

    def step(*place):
        paged_latent_attention(q[:BATCH], latents[:BATCH], up, *place, 1 / 16, out, rotation)

    yield from decoding("latent attention", step, PAGE, 576)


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
    stored, down, hidden = randn(32, 2880, 5760, std=0.02), randn(32, 2880, 2880, std=0.02), randn(LENGTH, 2880)
    yield from both_passes("gate_up_proj's layout", lambda: transposed(stored, True), stored)
    gate_up, extras = transposed(stored, True), ExpertExtras(randn(32, 5760), randn(32, 2880), Clamp(1.702, 7.0))
    weights, index = randn(LENGTH, 32).detach().softmax(1).topk(4)
    inputs, layer = (hidden, index, weights), (gate_up, down, ExecutionSpec(), extras)
    yield from both_passes("experts", lambda: experts(*inputs, *layer), (hidden, gate_up, down, *extras[:2]))
    yield "experts, decode", graph_microseconds([functools.partial(pack_experts(*layer), *(x[:BATCH] for x in inputs))])


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    result = {}
    with gpu_lock.exclusive():
        for part in (latent(), with_sinks(None), with_sinks(128), clamped_experts()):
            for name, time in part:
                result[name] = time
                print(f"{name:>56} {time:8.1f}", flush=True)
    save("latent_attention", result)


if __name__ == "__main__":
    main()
