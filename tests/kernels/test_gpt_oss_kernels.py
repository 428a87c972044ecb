"""The kernels for what gpt-oss adds: sinks, windows, the experts' biases and clamp, and its weights' layout."""

import pytest
import torch
from attending import packed, page_table, paged_batch
from helpers import DEVICE, GPU, dirty_allocator, layer_weights, randn, relative_error, routed, same_bits
from paged import dirty_cache

from nvfp4_plugins import ExecutionSpec, experts, pack_experts
from nvfp4_plugins.kernels.attention.backward import sinks_gradient
from nvfp4_plugins.kernels.quantize import rounded
from nvfp4_plugins.operands import Clamp, ExpertExtras
from nvfp4_plugins.ops import fused, strict
from nvfp4_plugins.ops.experts import combine
from nvfp4_plugins.ops.layout import transposed
from nvfp4_plugins.reference import experts as reference_experts
from nvfp4_plugins.reference import strict as reference

CLAMP = Clamp(1.702, 7.0)
HEADS, KV_HEADS, SIZE = (64, 8, 64) if GPU else (2, 1, 16)
WINDOWS = [(None, "bf16"), (128, "bf16"), (128, "int8")] if GPU else [(None, "bf16"), (70, "bf16"), (3, "int8")]


@pytest.mark.parametrize(("window", "kind"), WINDOWS)
def test_attention_is_the_same_packed_chunked_and_decoded(window, kind):
    lengths = [1600, 1, 513, 64, 129] if GPU else [530 if kind == "bf16" else 70, 1, 9]
    q, k, v = (randn(sum(lengths), n, SIZE) * 1.5 for n in (HEADS, KV_HEADS, KV_HEADS))
    seen, scale = strict.through_int8_cache(q, k, v) if kind == "int8" else (q, k, v), SIZE**-0.5
    options = {"window": window, "sinks": randn(HEADS) + 4}
    whole, want = strict.attention(*seen, packed(lengths), scale, **options), torch.empty_like(q)
    reference.attention(*seen, packed(lengths), scale, want, **options)
    assert relative_error(whole, want) < 3e-3
    reference.attention(
        *seen, packed(lengths), scale, want, **options | ({"window": window + 1} if window else {"sinks": None})
    )
    assert relative_error(whole, want) > 0.02

    table = page_table(lengths)
    cache = dirty_cache(table.numel(), KV_HEADS, SIZE, kind, DEVICE)
    _, slots, _ = paged_batch([(s, 0, n) for s, n in enumerate(lengths)], lengths, table)
    reference.rotate_into_cache(q, k, v, cache, slots, None)

    def check(spans):
        rows, slots, batch = paged_batch(spans, lengths, table)
        for row, (_, first, _) in zip(batch.keys, spans if window else []):
            row[: max(0, first - window + 1) // 64] = 1 << 30  # freed pages
        for out in (q[rows] * torch.nan for _ in range(2)):
            strict.paged_attention(q[rows], k[rows], v[rows], cache, slots, batch, scale, out, **options)
            assert same_bits(out, whole[rows])

    last = lengths[0] - 1
    check([(0, last - 30, last), (1, 0, 1), (2, 0, 7), *([(0, 0, 700), (0, 700, 1600)] if GPU else [])])
    check([(0, at, at + 1) for at in [last, 63, 64, *torch.randint(last, (200 if GPU else 3,)).tolist()]])
    for part in cache if window else []:
        if part is not None and part.is_floating_point():
            stale = slots[: last - 5 - window + 1]
            part[stale // 64, stale % 64] = torch.nan
    check([(0, last - 5, last), (0, last - 5, last - 4)])


@pytest.mark.parametrize("window", [None, 128 if GPU else 5])
def test_attention_gradients(window):
    """torch's FlashAttention gives those of the heads, and needs a GPU."""
    sequences, sinks = packed(lengths := [700, 1, 300, 64, 129] if GPU else [20, 1, 7]), randn(HEADS) + 2
    leaves = [x.requires_grad_() for x in (*(randn(sum(lengths), n, SIZE) for n in (HEADS, KV_HEADS, KV_HEADS)), sinks)]
    out, lse = strict.attention_and_lse(*leaves[:3], sequences, 0.2, window=window, sinks=sinks)
    grad = randn(*out.shape)
    want = reference.attention_backward(grad, *leaves[:3], sequences, 0.2, out, None, window, sinks)
    got = torch.autograd.grad(out, leaves, grad) if GPU else [sinks_gradient(grad, out, lse, sinks)]
    assert max(map(relative_error, got, want[-len(got) :])) < 0.008


def test_the_clamp_agrees_on_every_gate():
    gate = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16).view(-1, 512)
    both = torch.cat([gate, (5 * torch.randn(gate.shape)).bfloat16()], 1)
    got, want = rounded(both.to(DEVICE), None, gated=True, clamp=CLAMP).cpu(), reference_experts.swiglu(both, CLAMP)
    torch.testing.assert_close(got[gate > -40], want[gate > -40], rtol=2**-6, atol=1e-36)
    assert (got == want)[gate > -40].double().mean() > 0.99 and got[gate.isnan()].isnan().all()
    assert (got[gate.isfinite() & (gate <= -40)].abs() < 1e-20).all()


SPECS = {name: ExecutionSpec.preset(name) for name in ("default", "w4a16", "minite")}
SPECS["bf16"] = ExecutionSpec().unquantized()


@pytest.mark.parametrize("name", SPECS)
def test_experts_follow_the_reference_in_any_batch(name):
    spec, (count, width, inner, k) = SPECS[name], (8, 2880, 2880, 4) if GPU else (3, 48, 64, 2)
    tokens, (gate_up, down) = 600 if GPU else 14, layer_weights(count, width, inner)
    hidden, index, weights = routed(tokens, width, count, k)
    index[1, 0] = -1
    leaves = [
        x.requires_grad_()
        for x in (hidden, weights, 2 * gate_up, down, randn(count, 2 * inner), 8 * randn(count, width))
    ]
    arguments = *leaves[2:4], spec, ExpertExtras(*leaves[4:], CLAMP)
    dirty_allocator()
    got, sampler, grad = experts(hidden, index, weights, *arguments), pack_experts(*arguments), randn(tokens, width)
    got_grads = torch.autograd.grad(got, leaves, grad)

    with torch.no_grad():
        inputs, matrices = (hidden, index, weights), (sampler.gate_up_proj, sampler.down_proj)
        want, _, fc2 = reference_experts.forward(*inputs, *matrices, spec, sampler.extras)
        assert relative_error(got, want) < 3e-3
        assert (
            relative_error(
                reference_experts.forward(*inputs, *matrices, spec, sampler.extras._replace(clamp=Clamp(1.702, 9.0)))[
                    0
                ],
                want,
            )
            > 0.02
        )
        want_grads = reference_experts.backward(
            grad, *inputs, *leaves[2:4], sampler.trace(*inputs)[1], fc2, spec, sampler.extras
        )
        errors = list(map(relative_error, got_grads, want_grads))
        print("gradient errors:", errors)
        assert len(errors) == 6 and max(errors) < 0.008

        for size in [1, 30, 100] if GPU and name != "minite" else [3]:
            assert same_bits(sampler(*(x[:size] for x in inputs)), got[:size])
        few = [x[:3] for x in inputs]
        assert same_bits(combine(sampler.by_slot(*few), *few[1:], spec), got[:3])

        for size in [3, 600] if GPU else [3]:
            logits, norm = randn(size, count), randn(width)
            total, x, operand = fused.add_and_norm(hidden[:size], hidden[:size], 1.0, norm, 1e-6, spec)
            rows = fused.run_experts(logits, k, True, None, None, x, operand, sampler)
            want = total + sampler(x, *reversed(strict.top_k(logits, k, True)))
            assert same_bits(fused.add_and_norm(total, rows, 1.0, norm, 1e-6)[0], want)


@pytest.mark.parametrize("interleaved", [False, True])
def test_transposed_weights(interleaved):
    weight = torch.randn(2, 80, 160, device=DEVICE, requires_grad=True)
    want = (torch.cat([weight[..., 0::2], weight[..., 1::2]], 2) if interleaved else weight).mT.bfloat16()
    got, grad = transposed(weight, interleaved), randn(*want.shape)
    assert same_bits(got, want) and same_bits(*(torch.autograd.grad(y, weight, grad)[0] for y in (got, want)))
