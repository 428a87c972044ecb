import pytest
import torch
from attending import ints, packed, page_table, paged_batch
from helpers import DEVICE, GPU, dirty_allocator, needs_gpu, randn, relative_error, same_bits

from nvfp4_plugins.kernels import latent as kernels
from nvfp4_plugins.kernels.latent import attend, portable
from nvfp4_plugins.operands import LatentRotation
from nvfp4_plugins.ops import strict
from nvfp4_plugins.ops.latent import latent_attention, paged_latent_attention, rotate_latent
from nvfp4_plugins.reference import latent as reference
from nvfp4_plugins.reference import strict as reference_strict
from nvfp4_plugins.sequences import Sequences

# (heads, rank, plain, rope, value size)
GLM, DEEPSEEK, TINY = (20, 512, 192, 64, 256), (128, 512, 128, 64, 128), (3, 40, 24, 8, 16)


def inputs_of(shape, tokens):
    heads, rank, plain, rope, value = shape
    return (
        2 * randn(tokens, heads, plain + rope),
        randn(tokens, rank + rope),
        randn(heads * (plain + value), rank) / rank**0.5,
    )


@pytest.mark.parametrize("shape", [GLM, DEEPSEEK, TINY] if GPU else [(2, 40, 24, 8, 16)], ids=str)
def test_it_is_the_same_packed_chunked_and_decoded(monkeypatch, shape):
    if not GPU:  # it has a program for each token, which is slow in the interpreter
        monkeypatch.setattr("nvfp4_plugins.kernels.strict.rope", reference_strict.rope)
    (_, rank, plain, rope, _), interleaved, page = shape, shape != DEEPSEEK, 128 if shape == DEEPSEEK else 64
    lengths = [9300 if shape == GLM else 1100, 1, 70, 1023, 1025, 64] if GPU else [516, 1, 10]
    (q, raw, up), scale = inputs_of(shape, sum(lengths)), (plain + rope) ** -0.5
    angles, norm = 3 * randn(len(q), rope // 2), 1 + randn(rank) / 4
    cos, sin = angles.cos(), angles.sin()
    ready = rotate_latent(q, strict.rms_norm(raw[:, :rank], norm, 1e-6), raw[:, rank:], cos, sin, interleaved)
    dirty_allocator()
    whole = latent_attention(*ready, up, packed(lengths), scale)
    table = page_table(lengths, page)
    cache = q.new_full((table.numel(), page, rank + rope), torch.nan)

    # The reference takes each sequence's last queries only, for its memory's sake.
    rows, _, batch = paged_batch([(s, max(0, n - 70), n) for s, n in enumerate(lengths)], lengths, table, page)
    batch.keys, want = packed(lengths).keys, whole[rows]
    reference.attention(ready[0][rows], ready[1], up, batch, scale, want)
    assert relative_error(whole[rows], want) < 6e-3

    def run(spans, fused=True):
        """Each span is (sequence, first query, end). The second pass over them is another layer's."""
        rows, slots, batch = paged_batch(spans, lengths, table, page)
        rotation = LatentRotation(cos[rows], sin[rows], interleaved, norm, 1e-6) if fused else None
        both = torch.cat([x[rows].flatten(1) for x in ((q, raw) if fused else ready)], 1)
        heads, latent = both[:, : -raw.shape[1]].unflatten(1, q.shape[1:]), both[:, -raw.shape[1] :]
        outs = [whole[rows] * torch.nan for _ in range(2 if GPU or batch.longest_query == 1 else 1)]
        for out in outs:
            paged_latent_attention(heads, latent, up, cache, slots, batch, scale, out, rotation)
        return all(same_bits(out, whole[rows]) for out in outs)

    cuts = [length * 2 // 3 for length in lengths]
    if not GPU:  # the interpreter is slow
        cuts[0] = 500
        cache.flatten(0, 1)[paged_batch([(0, 0, 500)], lengths, table)[1]] = ready[1][:500]
    assert run([(s, 0, cut) for s, cut in enumerate(cuts) if GPU or s], fused=False)
    assert run([(s, cut, length) for s, (cut, length) in enumerate(zip(cuts, lengths))])
    assert run([(0, 512, 513), *((0, first, first + 2) for first in range(0, 40 if GPU else 4, 2)), (2, 9, 10)])
    for count in [1, 7, 64, 600] if GPU else [3]:
        spans = [(s, int(torch.randint(lengths[s], ()))) for s in torch.randint(len(lengths), (count,)).tolist()]
        assert run([(s, at, at + 1) for s, at in [*spans, (0, lengths[0] - 1), (0, 511), (0, 512)]])
    cache[table[2, 0], :8] = 0
    assert not run([(2, 9, 10)])


@pytest.mark.parametrize("pool", [512, 3, 0] if GPU else [2])
def test_any_split_of_the_keys_gives_the_same_bits_beside_padding(monkeypatch, pool):
    """Two queries take the prefill kernel, which splits nothing. On the CPU, the heads need two jobs."""
    monkeypatch.setattr(attend, "FURTHER_JOBS", pool)
    shape, pages = (GLM, 146) if GPU else ((35, 16, 8, 8, 8), 26)
    (q, latent, up), cache = inputs_of(shape, 3), randn(pages, 64, shape[1] + shape[3])
    before, table = cache.clone(), ints([list(range(pages))] * 2)

    def run(first):
        out, batch = (
            q.new_full((3 - first, shape[0], shape[4]), torch.nan),
            Sequences(ints([0, 2 - first, 3 - first]), ints([pages * 64 - 9, 0]), table, 2 - first),
        )
        paged_latent_attention(q[first:], latent[first:], up, cache, ints([-1] * len(out)), batch, 0.1, out)
        return out

    assert same_bits(got := run(1), run(0)[1:]) and got[0].isfinite().all() and not got[1].any()
    assert same_bits(cache, before)


def test_queries_beyond_the_keys_get_zeros():
    q, latent, up = inputs_of(GLM if GPU else TINY, 30)
    got = latent_attention(q, latent, up, Sequences(ints([0, 30]), ints([4]), ints([26]), 30), 0.1)
    assert not got[:26].any() and same_bits(got[26:], latent_attention(q[26:], latent[26:], up, packed([4]), 0.1))


@pytest.mark.parametrize("shape", [GLM, (16, *DEEPSEEK[1:]), TINY] if GPU else [TINY, (2, 16, 8, 8, 24)], ids=str)
def test_gradients(monkeypatch, shape):
    lengths = [700, 1, 1300, 64, 129] if GPU else [20, 1, 7]
    leaves, sequences = [x.requires_grad_() for x in inputs_of(shape, sum(lengths))], packed(lengths)

    def on_cpu(grad, q, k, v, sequences, scale, out, lse):
        """torch's FlashAttention needs a GPU. It would use the forward pass's sums."""
        scores = torch.einsum("thd,shd->hts", q[:20].float(), k[:20].float()) * scale
        assert relative_error(lse[:, :20], (scores + torch.full((20, 20), -torch.inf).triu(1)).logsumexp(2)) < 4e-3
        return reference_strict.attention_backward(grad, q, k, v, sequences, scale, out, lse)

    if not GPU:
        monkeypatch.setattr(kernels, "backward", on_cpu)
    out = latent_attention(*leaves, sequences, 0.07)
    grad = randn(*out.shape)
    want = reference.attention_backward(grad, *leaves, sequences, 0.07, out, None)
    errors = list(map(relative_error, torch.autograd.grad(out, leaves, grad), want))
    print("gradient errors:", errors)
    assert max(errors) < 0.02
    if GPU:  # ranks that share the latent pass it as FP32, and add their parts of its gradient before they round
        wide = leaves[1].float()
        (got,) = torch.autograd.grad(latent_attention(leaves[0], wide, leaves[2], sequences, 0.07), wide, grad)
        assert relative_error(got, want[1]) < 0.02 and relative_error(got.bfloat16(), got) > 5e-4


@needs_gpu
def test_hoppers_kernel_equals_the_portable_one_on_many_jobs(monkeypatch):
    """Several times, as a race between a kernel's warps shows in few of its jobs."""
    lengths = [9000, *torch.randint(1, 1500, (10,)).tolist()]
    inputs = *inputs_of(GLM, sum(lengths)), packed(lengths), 0.07
    if (chosen := attend.choose(inputs[1], 512)) is portable:
        assert torch.cuda.get_device_capability()[0] != 9
        pytest.skip("needs an H100 or H200")
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "choose", lambda *arguments: portable)
        want = latent_attention(*inputs)
    assert all(torch.equal(latent_attention(*inputs), want) for _ in range(10))
    assert attend.find_fault(chosen, DEVICE) is None


@needs_gpu
def test_a_graph_follows_new_lengths():
    (q, latent, up), cache, table = inputs_of(GLM, 8), randn(8 * 64, 64, 576), page_table([4096] * 8)
    starts, counts, nowhere, graph = ints(range(9)), ints([9] * 8), ints([-1] * 8), torch.cuda.CUDAGraph()

    def run():
        out = q.new_empty(8, 20, 256)
        paged_latent_attention(q, latent, up, cache, nowhere, Sequences(starts, counts, table, 1), 0.07, out)
        return out

    before = run()
    with torch.cuda.graph(graph):
        out = run()
    counts.copy_(torch.randint(1, 4097, (8,)))
    graph.replay()
    assert same_bits(out, run()) and not same_bits(out, before)
