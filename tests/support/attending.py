"""Batches for the attention operations, whole and in parts."""

from itertools import accumulate

import torch
from helpers import DEVICE

from nvfp4_plugins.sequences import Sequences


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def packed(lengths):
    starts = [0, *accumulate(lengths)]
    return Sequences(ints(starts), ints(lengths), ints(starts[:-1]), max(lengths))


def page_table(lengths, page=64):
    width = -(-max(lengths) // page)
    return torch.randperm(len(lengths) * width, device=DEVICE).int().view(-1, width)


def paged_batch(spans, lengths, table, page=64):
    """Each span is (sequence, first query, end). Returns the queries' packed rows, their slots and the batch."""
    owner = torch.cat([torch.full((b - a,), s) for s, a, b in spans]).to(DEVICE)
    position = torch.cat([torch.arange(a, b) for _, a, b in spans]).to(DEVICE)
    rows, slots = packed(lengths).keys[owner] + position, table[owner, position // page].long() * page + position % page
    sizes, ends = [b - a for _, a, b in spans], [end for _, _, end in spans]
    return (
        rows,
        slots,
        Sequences(ints([0, *accumulate(sizes)]), ints(ends), table[[s for s, _, _ in spans]], max(sizes)),
    )
