"""Causal attention at Qwen3-30B-A3B's heads, in TFLOP/s: ours beside FlashAttention 3, cuDNN and torch's own."""

import argparse
import functools

import gpu_lock
import torch
from results import save
from timing import microseconds
from torch.nn.attention import SDPBackend, sdpa_kernel

from nvfp4_plugins.ops import strict
from nvfp4_plugins.sequences import Sequences

HEADS, KV_HEADS, SIZE = 32, 4, 128
SHAPES = (16, 1024), (2, 8192), (1, 32768)
BACKWARD_PRODUCTS = 2.5


def ours(q, k, v, starts, length):
    sequences = Sequences(starts, starts.diff(), starts[:-1], length)
    return lambda: strict.attention(q, k, v, sequences, SIZE**-0.5)


def flash_attention_3(q, k, v, starts, length):
    """vLLM's, which has no backward pass."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    heads = q.detach(), k.detach(), v.detach()
    return lambda: flash_attn_varlen_func(*heads, length, starts, length, starts, causal=True, fa_version=3)


def sdpa(backend, q, k, v, starts, length):
    def forward():
        heads = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    return forward


ARMS = {
    "ours": ours,
    "FlashAttention 3": flash_attention_3,
    "cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "torch's FlashAttention 2": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
}


def measure(count, length):
    q, k, v, grad = (
        torch.randn(count * length, heads, SIZE, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    starts = torch.arange(count + 1, dtype=torch.int32, device="cuda") * length
    megaflops, result = 2 * count * length**2 * HEADS * SIZE / 1e6, {}
    for name, make in ARMS.items():
        out = (forward := make(q, k, v, starts, length))()
        row = result[name] = {"forward": megaflops / microseconds(forward, 150)}
        if out.requires_grad:
            backward = functools.partial(torch.autograd.grad, out, (q, k, v), grad, retain_graph=True)
            row["backward"] = BACKWARD_PRODUCTS * megaflops / microseconds(backward, 150)
        print(f"{count} x {length} {name:>24}", *(f"{key} {value:.0f}" for key, value in row.items()), flush=True)
    return result


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with gpu_lock.exclusive():
        save("attention", {f"{count} x {length}": measure(count, length) for count, length in SHAPES})


if __name__ == "__main__":
    main()
