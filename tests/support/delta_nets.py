"""Inputs for the delta net alone, and a way to feed them through a cache in parts."""

from itertools import accumulate

import torch
from helpers import same_bits

from nvfp4_plugins.operands import DeltaCache, DeltaWeights, delta_page_size
from nvfp4_plugins.ops.delta_net import delta_net, with_spare_taps
from nvfp4_plugins.sequences import Sequences


def dirty_pages(count, size, device):
    """Every value in them is NaN, in BF16 and in FP32. There is a gap between the pages, as in an engine."""
    return torch.full((count, size + 32), torch.nan, dtype=torch.bfloat16, device=device)[:, :size]


class Case:
    def __init__(self, lengths, key_heads, heads, size, device, alike=0.0):
        """`alike` is the size of a part that all tokens share, which makes their keys nearly parallel."""
        self.lengths, self.size, self.starts = lengths, size, [0, *accumulate(lengths)]
        self.widths = [channels := (2 * key_heads + heads) * size, heads, heads]
        projected = torch.randn(sum(lengths), sum(self.widths)) + alike * torch.randn(sum(self.widths))
        self.projected = projected.to(device, torch.bfloat16)
        # From heads that remember many chunks to heads that forget at once.
        weights = torch.randn(channels, 4) / 2, torch.linspace(-6, 1, heads), torch.randn(heads)
        self.weights = DeltaWeights(*(weight.to(device, torch.bfloat16) for weight in weights))
        self.pages = dirty_pages(len(lengths), delta_page_size(heads, size, channels, 4), device)
        self.sequences = self._sequences(lengths, lengths)

    def _ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.projected.device)

    def _sequences(self, sizes, counts):
        starts = self._ints([0, *accumulate(sizes)])
        return Sequences(starts, self._ints(counts), starts[:-1], max(sizes))

    def inputs(self):
        return *self.projected.split(self.widths, 1), self.weights, self.size, self.sequences

    def rows(self, spans):
        return [self.starts[s] + position for s, first, end in spans for position in range(first, end)]

    def part(self, spans, wrong=0):
        """Each span is (sequence, first token, end). An idle sequence and two tokens follow, as in a CUDA graph.

        The last span's last `wrong` tokens are not the sequence's own.
        """
        projected = torch.nn.functional.pad(self.projected[self.rows(spans)], (0, 0, 0, 2))
        projected[-2 - wrong : -2].normal_()
        sequences = self._sequences([end - first for _, first, end in spans] + [0], [end for *_, end in spans] + [0])
        cache = DeltaCache(self.pages, self._ints([len(self.pages) - 1 - s for s, _, _ in spans] + [-1]))
        out = delta_net(*projected.split(self.widths, 1), self.weights, self.size, sequences, cache)
        assert not out[-2:].any()
        return out[:-2]

    def survives_drafts(self, steps, depth):
        """Whether the first sequence keeps its bits. A step is (first token, tokens kept, tokens then taken back)."""
        want, own = delta_net(*self.inputs()), self.weights
        self.weights = with_spare_taps(own, depth)
        self.pages = dirty_pages(1, delta_page_size(self.widths[1], self.size, *self.weights.taps.shape), own[0].device)
        got = [self.part([(0, first, first + kept + wrong)], wrong)[:kept] for first, kept, wrong in steps]
        self.weights = own
        return same_bits(torch.cat(got), want[: sum(map(len, got))])
