"""An index of text that predicts a sequence's next tokens from what followed its last few before.

It only proposes drafts, which the sampler verifies. So a hash collision or a forgotten entry can only cost time.
"""

from collections.abc import Iterator, Sequence

ORDERS = (1, 2, 4, 8)
"""The lengths of the suffixes that are indexed. Each token adds at most one entry for each."""
_MOST_LEAD, _MIXED, _TOKEN_SHIFT = 3, 4, 3
"""An entry is one int, which the garbage collector ignores: a token, whether others were seen too, and its lead."""
_EVIDENCE = (1 << _TOKEN_SHIFT) - 1
_MEMORY = 1024


class Odds:
    """Learns how often each kind of prediction is right. A kind is a suffix's length with the evidence in its entry."""

    def __init__(self) -> None:
        # Each kind starts with two misses, so that nothing is drafted before it has been seen to work.
        self._hits = [0.0] * (len(ORDERS) << _TOKEN_SHIFT)
        self._trials = [2.0] * len(self._hits)

    def chance(self, kind: int) -> float:
        """Returns the share of this kind's recent predictions that were right."""
        return self._hits[kind] / self._trials[kind]

    def note(self, kind: int, hit: bool) -> None:
        """Counts one prediction. Old ones fade, as the policy changes in training."""
        self._hits[kind] += hit
        self._trials[kind] += 1
        if self._trials[kind] > _MEMORY:
            self._hits[kind] /= 2
            self._trials[kind] /= 2


class SuffixIndex:
    """Maps each suffix to the token that leads among those that followed it, by a running majority vote."""

    def __init__(self, odds: Odds) -> None:
        self._odds = odds
        self._entries: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        """Frees all entries."""
        self._entries.clear()

    def add(self, context: Sequence[int], tokens: Sequence[int], sampled: bool = True) -> None:
        """Indexes the tokens that follow `context`. Sampled ones also tell the odds whether they were predicted."""
        entries, tail = self._entries, tuple(context[-ORDERS[-1] :])
        for token in tokens:
            fresh, predicted = token << _TOKEN_SHIFT | 1, None
            for level, order in enumerate(ORDERS):
                if order > len(tail):
                    break
                key = hash(tail[-order:])
                entry = entries.get(key)
                if entry is None:
                    entries[key] = fresh
                    continue
                hit, lead = entry >> _TOKEN_SHIFT == token, entry & _MOST_LEAD
                predicted = level << _TOKEN_SHIFT | entry & _EVIDENCE, hit
                if hit:
                    entries[key] = entry + (lead < _MOST_LEAD)
                else:
                    entries[key] = (entry - 1 if lead > 1 else fresh) | _MIXED
            if sampled and predicted:
                self._odds.note(*predicted)
            tail = (*tail[1 - ORDERS[-1] :], token)

    def continuation(self, context: Sequence[int]) -> Iterator[tuple[int, float]]:
        """Yields the tokens that may follow, each with the chance that it and all before it are right."""
        tail, chance = tuple(context[-ORDERS[-1] :]), 1.0
        while True:
            for level in reversed(range(len(ORDERS))):
                if ORDERS[level] <= len(tail) and (entry := self._entries.get(hash(tail[-ORDERS[level] :]))):
                    break
            else:
                return
            chance *= self._odds.chance(level << _TOKEN_SHIFT | entry & _EVIDENCE)
            yield entry >> _TOKEN_SHIFT, chance
            tail = (*tail[1 - ORDERS[-1] :], entry >> _TOKEN_SHIFT)
