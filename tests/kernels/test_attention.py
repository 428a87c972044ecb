import pytest
import torch
from attending import ints, packed, page_table, paged_batch
from helpers import DEVICE, GPU, needs_gpu, randn, relative_error, same_bits
from paged import dirty_cache

from nvfp4_plugins.kernels import attention as kernels
from nvfp4_plugins.kernels.attention import choice, decode_plan, settings
from nvfp4_plugins.operands import KvCache
from nvfp4_plugins.ops import strict
from nvfp4_plugins.reference import strict as reference
from nvfp4_plugins.sequences import Sequences

needs_hopper = pytest.mark.skipif(not GPU or torch.cuda.get_device_capability()[0] != 9, reason="needs an H100 or H200")


SHAPES = [(32, 4, 128), (12, 1, 128), (3, 3, 128), (9, 3, 80), (4, 4, 64)]
CASES = [(*shape, kind) for shape in SHAPES for kind in ("bf16", "int8")]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "kind"), CASES if GPU else [(3, 1, 24, "bf16"), (2, 1, 16, "int8")]
)
def test_attention_is_the_same_packed_chunked_and_decoded(heads, kv_heads, size, kind):
    lengths = [9300, 1, 1023, 1025, 2050, 64] if GPU else [520 if kind == "bf16" else 66, 1, 70]
    q, k, v = (randn(sum(lengths), n, size) * 2 for n in (heads, kv_heads, kv_heads))
    seen = strict.through_int8_cache(q, k, v) if kind == "int8" else (q, k, v)
    sequences, scale = packed(lengths), size**-0.5
    whole, want = strict.attention(*seen, sequences, scale), torch.empty_like(q)
    if kind == "bf16":
        reference.attention(*seen, sequences, scale, want)
        assert relative_error(whole, want) < 3e-3
    else:
        assert 0 < relative_error(whole, strict.attention(q, k, v, sequences, scale)) < 0.05

    table = page_table(lengths)
    cache = dirty_cache(table.numel(), kv_heads, size, kind, DEVICE, heads_first=heads != kv_heads)
    if (heads, kind) == (32, "bf16"):  # as newer vLLM lays it out, with each key beside its value
        cache = KvCache(*torch.cat([x.transpose(1, 2) for x in cache[:2]], -1).transpose(1, 2).chunk(2, -1))

    def check(spans):
        """Each span is (sequence, first query, end). The second pass over them is another layer's."""
        rows, slots, batch = paged_batch(spans, lengths, table)
        for out in (q[rows] * torch.nan for _ in range(2 if GPU or batch.longest_query == 1 else 1)):
            strict.paged_attention(q[rows], k[rows], v[rows], cache, slots, batch, scale, out)
            assert same_bits(out, whole[rows])

    cuts, edge = [length * 2 // 3 for length in lengths], min(lengths[0] - 2, 512)
    check([(s, 0, cut) for s, cut in enumerate(cuts)])
    check([(s, cut, length) for s, (cut, length) in enumerate(zip(cuts, lengths))])
    # Decoding beside more short prefills than the launch expects.
    check([(0, edge, edge + 1), *((0, first, first + 2) for first in range(0, 40, 2)), (2, 9, 10)])
    for count in ([1, 7, 64, 200, 600, 2500] if heads == 32 else [7, 200]) if GPU else [11]:
        spans = [(s, int(torch.randint(lengths[s], ()))) for s in torch.randint(len(lengths), (count,)).tolist()]
        check([(s, position, position + 1) for s, position in [*spans, (0, lengths[0] - 1), (0, edge - 1), (0, edge)]])


@pytest.mark.parametrize("pool", [4096, 3, 0])
def test_any_split_of_a_long_sequences_keys_gives_the_same_bits(monkeypatch, pool):
    """Its keys reach past the short segments. The two last queries take the prefill kernel, which splits nothing."""
    monkeypatch.setattr(settings, "FURTHER_PARTS", pool)
    size = 128 if GPU else 16
    q, cache, table = randn(2, 2, size) * 2, KvCache(*randn(2, 146, 64, 1, size)), ints([list(range(146))])

    def attend(q):
        out, nowhere = q * torch.nan, torch.full((len(q),), -1, device=DEVICE)
        batch = Sequences(ints([0, len(q)]), ints([9300]), table, len(q))
        strict.paged_attention(q, q[:, :1], q[:, :1], cache, nowhere, batch, 0.25, out)
        return out

    assert same_bits(attend(q[1:]), attend(q)[1:])


@pytest.mark.parametrize(("shares", "pool"), [(1000, 1024), (66, 1024), (1000, 20)])
def test_a_plan_covers_each_decoding_sequences_keys_once_within_its_pool(shares, pool):
    keys, queries = torch.randint(2, (40,)) * torch.randint(40000, (40,)) + 1, torch.randint(4, (40,)).clamp(max=2)
    batch = Sequences(ints([0, *queries.cumsum(0)]), ints(keys.tolist()), ints([[0]] * 40), 2)
    plan = decode_plan.make_plan(batch, shares, pool)
    parts, slots = plan.parts[: plan.counters[0], :5].tolist(), []
    assert len(parts) <= (queries == 1).sum() + pool
    for sequence, (first_slot, count) in enumerate(plan.slots.tolist()):
        own, reached = sorted(part for part in parts if part[0] == sequence), 0
        for _, token, segment, end, _ in own:
            assert (token, reached) == (queries[:sequence].sum(), 512 * segment + 512 * max(0, segment - 16))
            reached = end
        assert reached == (keys[sequence] if queries[sequence] == 1 else 0)
        assert [part[4] for part in own] == (list(range(first_slot, first_slot + count)) or [-1] * len(own))
        slots += range(first_slot, first_slot + count)
    assert sorted(slots) == list(range(len(slots))) and 0 < len(slots) <= pool + min(40, pool)


@needs_gpu
def test_decodes_memory_does_not_grow_with_the_longest_possible_sequence():
    q, cache, peaks = randn(256, 32, 128), KvCache(*randn(2, 1, 64, 4, 128)), []
    for pages in (64, 4096):
        batch = Sequences(ints(range(257)), ints([9] * 256), ints([[0] * pages] * 256), 1)
        out, nowhere = torch.empty_like(q), ints([-1] * 256)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        strict.paged_attention(q, q[:, :4], q[:, :4], cache, nowhere, batch, 0.25, out)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert max(peaks) < 32 << 20


@needs_gpu
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 4, 128), (3, 3, 128), (32, 4, 80)])
def test_attention_gradients(heads, kv_heads, size):
    lengths = [700, 1, 1300, 64, 129]
    inputs = [randn(sum(lengths), n, size).requires_grad_() for n in (heads, kv_heads, kv_heads)]
    out = strict.attention(*inputs, packed(lengths), 0.1)
    grad = randn(*out.shape)
    want = reference.attention_backward(grad, *inputs, packed(lengths), 0.1, out, None)
    assert all(relative_error(a, b) < 6e-3 for a, b in zip(torch.autograd.grad(out, inputs, grad), want))


@needs_gpu
@pytest.mark.parametrize("size", [128, 80])
def test_two_ranks_fp32_parts_of_a_kv_heads_gradient_add_up_to_one_ranks(size):
    """The control rounds each rank's part to BF16."""
    batch, (q, grad), keys = packed([700, 129]), randn(2, 829, 8, size), randn(2, 829, 1, size)

    def gradient(dtype, heads):
        own = keys.to(dtype, copy=True).requires_grad_()
        return torch.autograd.grad(strict.attention(q[:, heads], *own, batch, 0.1), own, grad[:, heads])[0]

    want = gradient(torch.bfloat16, slice(8))
    wide, rounded = (gradient(own, slice(4)) + gradient(own, slice(4, 8)) for own in (torch.float32, torch.bfloat16))
    assert relative_error(wide.bfloat16(), want) < 3e-4 and relative_error(rounded, want) > 1e-3


@needs_hopper
def test_hoppers_kernels_equal_the_portable_ones_on_many_jobs(monkeypatch):
    """Several times, as a race between a kernel's warps shows in few of its jobs."""
    lengths = [12000, *torch.randint(1, 1500, (30,)).tolist()]
    inputs = [(randn(sum(lengths), n, 128) * 2).requires_grad_() for n in (32, 4, 4)]
    grad, sequences = randn(*inputs[0].shape), packed(lengths)

    def run():
        out = strict.attention(*inputs, sequences, 0.1)
        return out, torch.autograd.grad(out, inputs, grad)

    assert kernels.hopper_kernels(inputs[0])
    with monkeypatch.context() as portable:
        portable.setattr(kernels, "hopper_kernels", lambda q: None)
        want, want_grads = run()
    for out, grads in (run() for _ in range(20)):
        assert torch.equal(out, want) and all(relative_error(a, b) < 1e-3 for a, b in zip(grads, want_grads))


@needs_hopper
@pytest.mark.parametrize("broken", [None, "prefill", "backward", "decoder"])
def test_under_another_triton_hoppers_kernels_must_pass_their_self_check(monkeypatch, capsys, broken):
    hopper = choice._load(DEVICE)
    wrong = {
        "prefill": lambda q, *rest, run=hopper.prefill: run(q * 1.01, *rest),
        "backward": lambda grad, *rest, run=hopper.backward: run(grad * 1.05, *rest),
        "decoder": lambda *arguments: 1 / 0,
    }
    monkeypatch.setattr(choice, "TESTED_TRITON", "none")
    if broken:
        monkeypatch.setattr(hopper, broken, wrong[broken])
    assert choice._load.__wrapped__(DEVICE) is (None if broken else hopper)
    assert ("FAILED" in capsys.readouterr().err) == bool(broken)
