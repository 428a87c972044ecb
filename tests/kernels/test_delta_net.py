import random
from itertools import pairwise

import pytest
import torch
from delta_nets import Case
from helpers import DEVICE, GPU, relative_error, same_bits
from paged import Paged, sampler_of
from tiny import QWEN35_35B_WIDTHS, tiny_model

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.kernels import delta_net as kernels
from nvfp4_plugins.operands import DeltaCache
from nvfp4_plugins.reference import delta_net as reference
from nvfp4_plugins.sequences import Sequences

# Key heads, heads and their size.
SHAPES = [(1, 2, 16), (2, 4, 128)] if GPU else [(1, 2, 16)]


@pytest.mark.parametrize(
    ("shape", "alike"), [*((shape, 0) for shape in SHAPES), (SHAPES[-1] if GPU else (1, 1, 64), 3)]
)
def test_the_chunked_form_is_the_recurrence_forward_and_backward(shape, alike):
    inputs = Case([300, 1, 64, 131] if GPU else [70] if alike else [130, 2], *shape, DEVICE, alike).inputs()
    got, want = kernels.forward(*inputs, None), reference.forward(*inputs, None)
    assert relative_error(got, want) < 0.01
    grad = torch.randn_like(want)
    errors = list(map(relative_error, kernels.backward(grad, *inputs), reference.backward(grad, *inputs)))
    assert max(errors) < (0.06 if alike else 0.02), errors


@pytest.mark.parametrize("shape", SHAPES)
def test_no_split_of_a_sequence_changes_a_bit(shape):
    case = Case([135, 67], *shape, DEVICE)
    want = kernels.forward(*case.inputs(), None)
    for spans in (
        [(0, 0, 1), (1, 0, 1)],
        [(0, 1, 2)],
        [(1, 1, 62), (0, 2, 21)],
        [(0, 21, 22), (1, 62, 63)],
        [(0, 22, 23), (1, 63, 64)],
        [(0, 23, 130), (1, 64, 65)],
        [(0, 130, 131), (1, 65, 66)],
        [(0, 131, 135), (1, 66, 67)],
        [(1, 0, 64)],  # a page that another sequence has used
        [(1, 64, 65)],
    ):
        assert same_bits(case.part(spans), want[case.rows(spans)]), spans
    case.pages.zero_()
    assert not same_bits(case.part([(1, 65, 66)]), want[case.rows([(1, 65, 66)])])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_rejected_draft_leaves_no_trace_unless_it_finishes_a_chunk_or_outruns_the_taps(shape):
    case, start = Case([72], *shape, DEVICE), [(0, 1, 0), (1, 1, 3), (2, 1, 0)]
    across = [(3, 55, 0), (58, 1, 3), (59, 2, 2), (61, 1, 1), (62, 1, 0), (63, 1, 0), (64, 1, 3), (65, 4, 0)]
    assert case.survives_drafts(start + across, 3)
    assert not case.survives_drafts([(0, 5, 0), (5, 1, 3), (6, 1, 0)], 2)
    assert not case.survives_drafts([(0, 62, 0), (62, 1, 1), (63, 1, 0), (64, 1, 0)], 3)


@pytest.mark.skipif(not GPU, reason="takes the interpreter too long")
@pytest.mark.parametrize("decoding", [0.5, 1.0])
def test_random_schedules_at_the_widths_of_qwen3_5(decoding):
    chance = random.Random(0)
    case = Case([8192 if decoding < 1 else 600, *(chance.randint(1, 600) for _ in range(15))], 16, 32, 128, DEVICE, 1)
    want, done = kernels.forward(*case.inputs(), None), [0] * 16
    while done != case.lengths:
        most = 1 if chance.random() < decoding else 300
        ends = [
            min(length, first + chance.choice([1, chance.randint(1, most)]))
            for first, length in zip(done, case.lengths)
        ]
        spans = [(s, first, end) for s, (first, end) in enumerate(zip(done, ends)) if end > first]
        assert same_bits(case.part(spans), want[case.rows(spans)]), spans
        done = ends


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("most", [1, 50])
def test_a_cuda_graph_follows_the_batch_that_it_is_replayed_with(most):
    case = Case([200, 200], 16, 32, 128, DEVICE)
    want, projected = kernels.forward(*case.inputs(), None), case.projected[: 2 * most].clone()
    starts, counts = (torch.zeros(size, dtype=torch.int32, device=DEVICE) for size in (3, 2))
    cache = DeltaCache(case.pages, torch.arange(2, dtype=torch.int32, device=DEVICE))
    inputs = *projected.split(case.widths, 1), case.weights, 128, Sequences(starts, counts, counts, most), cache
    kernels.forward(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernels.forward(*inputs)
    for first in range(0, 200, most):
        rows = case.rows([(0, first, first + most), (1, first // most, first // most + 1)])
        projected[: len(rows)] = case.projected[rows]
        starts.copy_(torch.tensor([0, most, most + 1]))
        counts.copy_(torch.tensor([first + most, first // most + 1]))
        graph.replay()
        assert same_bits(out[: len(rows)], want[rows])


@pytest.mark.skipif(not GPU, reason="takes the interpreter too long")
@torch.no_grad()
def test_a_sampler_at_the_widths_of_qwen3_5_has_the_learners_bits():
    model = tiny_model("qwen3_5_moe", device=DEVICE, **QWEN35_35B_WIDTHS | {"num_experts": 16})
    ids = torch.randint(331, (7, 8192), device=DEVICE)
    learner = convert(model, ExecutionSpec(alignment="strict"))
    want = torch.cat([learner(row[None], use_cache=False).logits for row in ids])
    paged, ends = Paged(sampler_of(learner), ids), [0, 1000, *range(1001, 1070), *range(1500, 8100, 1100), 8191, 8192]
    for first, end in pairwise(ends):
        got = paged.logits([(s, first, end) for s in range(len(ids))], padding=1)
        assert same_bits(got, want[:, first:end].flatten(0, 1)), (first, end)
