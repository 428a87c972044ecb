"""Drafts without a model: from a request's own text, and from the other samples of the same prompt."""

import dataclasses
from collections import deque
from collections.abc import Hashable, Iterator, Sequence

from .draft_costs import SYNCHRONOUS, Costs
from .suffixes import ORDERS, Odds, SuffixIndex

LARGEST_BATCH, MOST_KEYS = 64, 1 << 18
"""A batch with more requests, or more tokens in all, gets no drafts and is not indexed until it has shrunk.

The GPU waits for each request's lookups, and more tokens would not fit the indexes."""
MOST_ENTRIES = 1 << 20
"""The size of all indexes together. An entry takes about 100 bytes."""
_CATCH_UP = 4096
"""The most tokens that one step indexes, so that a backlog stalls no step for long."""
_MOST_ENDED = 64


@dataclasses.dataclass(eq=False)
class _Text:
    """Tokens after a context, of which the first `indexed` are in the index. A response's list is the engine's own."""

    context: Sequence[int]
    tokens: Sequence[int]
    indexed: int = 0

    def before(self, end: int) -> list[int]:
        recent = self.tokens[max(0, end - ORDERS[-1]) : end]
        return [*self.context[-ORDERS[-1] :], *recent] if end < ORDERS[-1] else list(recent)


@dataclasses.dataclass(eq=False)
class _Group:
    """The running samples of one prompt. `ended` has the responses that ended before all their tokens were indexed."""

    prompt: _Text
    index: SuffixIndex
    running: int = 0
    ended: deque[_Text] = dataclasses.field(default_factory=lambda: deque(maxlen=_MOST_ENDED))


def choose(
    guesses: list[Iterator[tuple[int, float]]], lengths: list[int], depth: int, most_rows: int, costs: Costs
) -> list[list[int]]:
    """Takes the likeliest tokens, and as many of them as give the most expected tokens per modelled time."""
    batch, keys, step_ms = len(lengths), float(sum(lengths)), costs.step_ms
    plain, fullest, candidates = step_ms(batch, batch, keys), batch * (1 + depth), []
    # Below `least`, a token would not pay for its row even in the fullest step.
    row_ms = step_ms(batch, fullest + 1, min(lengths) * costs.keys_read) - step_ms(batch, fullest, 0)
    least = row_ms * batch / plain
    for request, guess in enumerate(guesses):
        for place, (token, chance) in zip(range(depth), guess, strict=False):
            if chance <= least:
                break
            candidates.append((-chance, place, request, token))
    candidates.sort()
    best, count, expected = batch / plain, 0, float(batch)
    for taken, (negative_chance, _, request, _) in enumerate(candidates[: most_rows - batch], 1):
        expected, keys = expected - negative_chance, keys + lengths[request] * costs.keys_read
        if (rate := expected / (step_ms(batch, batch + taken, keys) + costs.verification_ms)) > best:
            best, count = rate, taken
    drafts: list[list[int]] = [[] for _ in lengths]
    for *_, request, token in candidates[:count]:
        drafts[request].append(token)
    return drafts


class Drafts:
    """Proposes up to `depth` tokens for each request, and at most as many as bring a step to `most_rows` rows."""

    def __init__(
        self,
        depth: int,
        most_rows: int,
        largest_batch: int = LARGEST_BATCH,
        most_keys: int = MOST_KEYS,
        most_entries: int = MOST_ENTRIES,
        costs: Costs = SYNCHRONOUS,
    ) -> None:
        self.depth, self.most_rows, self.costs = depth, most_rows, costs
        self.largest_batch, self.most_keys, self.most_entries = largest_batch, most_keys, most_entries
        self.entries = 0
        self._odds, self._allowance = Odds(), 0
        self._groups: dict[Hashable, _Group] = {}
        self._requests: dict[Hashable, tuple[_Group, _Text]] = {}

    def __contains__(self, request: Hashable) -> bool:
        return request in self._requests

    def start(self, request: Hashable, prompt: Sequence[int], response: Sequence[int]) -> None:
        """Adds a request to the group of its prompt. The caller keeps appending its tokens to `response`."""
        key = tuple(prompt)
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = _Group(_Text((), key), SuffixIndex(self._odds))
        group.running += 1
        self._requests[request] = group, _Text(group.prompt.tokens, response)

    def finish(self, request: Hashable) -> None:
        """Leaves a request's text to the rest of its group, and frees the group with its last request."""
        if request not in self._requests:
            return
        group, response = self._requests.pop(request)
        group.running -= 1
        if not group.running:
            self.entries -= len(self._groups.pop(tuple(group.prompt.tokens)).index)
        elif response.indexed < len(response.tokens):
            group.ended.append(response)

    def propose(self, requests: Sequence[Hashable]) -> list[list[int]]:
        """Returns a draft, which may be empty, for each request of the next step."""
        self.catch_up(requests)
        return self.look_up(requests, self.depth)

    def look_up(self, requests: Sequence[Hashable], depth: int) -> list[list[int]]:
        """Returns drafts of at most `depth` tokens from the index as it is."""
        if not (lengths := self._lengths_within_limits(requests)):
            return [[] for _ in requests]
        return choose(list(map(self.guesses, requests)), lengths, depth, self.most_rows, self.costs)

    def guesses(self, request: Hashable) -> Iterator[tuple[int, float]]:
        """Yields a request's likely next tokens, each with the chance that it and all before it are right."""
        group, response = self._requests[request]
        return group.index.continuation(response.before(len(response.tokens)))

    def _lengths_within_limits(self, requests: Sequence[Hashable]) -> list[int] | None:
        if len(requests) > min(self.largest_batch, self.most_rows - 1):
            return None
        lengths = [len(text.context) + len(text.tokens) for _, text in map(self._requests.__getitem__, requests)]
        return lengths if sum(lengths) <= self.most_keys else None

    def catch_up(self, requests: Sequence[Hashable]) -> None:
        """Indexes the new tokens of a batch's requests, unless the batch is too large for drafts."""
        if not self._lengths_within_limits(requests):
            return
        self._allowance, running = _CATCH_UP, [self._requests[request] for request in requests]
        groups = dict.fromkeys(group for group, _ in running)
        for group in groups:
            self._index(group, group.prompt)
        for group, response in running:
            self._index(group, response)
        for group in groups:
            while group.ended and self._index(group, group.ended[0]):
                group.ended.popleft()
        while self.entries > self.most_entries:
            largest = max((group.index for group in self._groups.values()), key=len)
            self.entries -= len(largest)
            largest.clear()

    def _index(self, group: _Group, text: _Text) -> bool:
        """Indexes as many of a text's new tokens as this step still may. Returns whether those were all."""
        if new := text.tokens[text.indexed : text.indexed + self._allowance]:
            before = len(group.index)
            group.index.add(text.before(text.indexed), new, sampled=text is not group.prompt)
            self.entries += len(group.index) - before
            text.indexed += len(new)
            self._allowance -= len(new)
        return text.indexed >= len(text.tokens)
