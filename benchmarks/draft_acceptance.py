"""How many drafts are right on the text of `granite_samples.py`, replayed in lock step. It needs no GPU and no engine.

A sample sees only what the others have produced so far. It also writes the trace that `draft_speed.py` replays.
"""

import argparse
import itertools
import json
import sys
import time
from collections import Counter

from results import FOLDER, save

from nvfp4_plugins.samplers.draft_costs import ASYNCHRONOUS
from nvfp4_plugins.samplers.drafts import Drafts

TRACE_DEPTH = 8


class Ngrams:
    """The rule of vLLM's method `ngram`: what followed the first earlier occurrence of the longest suffix."""

    def __init__(self, depth, shortest, longest):
        self._depth, self._orders, self._texts = depth, range(longest, shortest - 1, -1), {}

    def start(self, request, prompt, response):
        self._texts[request] = prompt, response

    def finish(self, request):
        del self._texts[request]

    def _draft(self, request):
        text = "".join(map(chr, itertools.chain(*self._texts[request])))
        for order in self._orders:
            if (found := text.find(text[-order:], 0, -1)) >= 0:
                return list(map(ord, text[found + order :][: self._depth]))
        return []

    def propose(self, requests):
        return list(map(self._draft, requests))


class Late(Drafts):
    """Ours as vLLM runs it by default: a step's tokens are indexed after the lookups for the next one."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, costs=ASYNCHRONOUS)

    def propose(self, requests):
        drafts = self.look_up(requests, self.depth)
        self.catch_up(requests)
        return drafts


class Alone(Late):
    """Ours without the other samples: a first token of its own puts each request in a group of its own."""

    def start(self, request, prompt, response):
        super().start(request, [1_000_000 + request, *prompt], response)


class Tracer(Late):
    """Drafts nothing, and notes before each token the chances of our guesses and how many of them are right."""

    def __init__(self, responses):
        super().__init__(TRACE_DEPTH, len(responses) + 1, len(responses), sys.maxsize)
        self._responses, self.traces = responses, [[] for _ in responses]

    def guesses(self, request):
        trace, guesses = self.traces[request], list(itertools.islice(super().guesses(request), TRACE_DEPTH))
        right = matching([token for token, _ in guesses], self._responses[request][len(trace) + 1 :])
        trace.append([right, [round(chance, 3) for _, chance in guesses]])
        return iter(())


def matching(draft, ahead):
    """A response's last token is never counted as drafted, as the step would have yielded it anyway."""
    return sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, draft, ahead[:-1])))


def replay(drafter, samples, first=0):
    """Runs (prompt, response) pairs as one batch after their prefill, and returns the counts of each."""
    running = {first + number: (response, response[:1]) for number, (_, response) in enumerate(samples)}
    counts = {name: Counter() for name in running}
    for (name, (_, written)), (prompt, _) in zip(running.items(), samples, strict=True):
        drafter.start(name, prompt, written)
    while True:
        for name in [name for name, (response, written) in running.items() if len(written) == len(response)]:
            drafter.finish(name)
            del running[name]
        if not running:
            return list(counts.values())
        start = time.process_time()
        drafts = drafter.propose(list(running))
        seconds = (time.process_time() - start) / len(running)
        for (name, (response, written)), draft in zip(running.items(), drafts, strict=True):
            right = matching(draft, response[len(written) :])
            written += response[len(written) : len(written) + right + 1]
            counts[name].update(steps=1, drafted=len(draft), accepted=right, seconds=seconds)


def figures(counts):
    total = sum(counts, Counter())
    return {
        "tokens a step": 1 + total["accepted"] / total["steps"],
        "drafted a step": total["drafted"] / total["steps"],
        "share accepted": total["accepted"] / max(1, total["drafted"]),
        "microseconds a request": 1e6 * total["seconds"] / total["steps"],
    }


def measure(drafter, groups, batch):
    """Runs the samples in batches of this size, in order. Only what the drafter has learned passes between them."""
    samples = [(group["prompt"], response) for group in groups for response in group["responses"]]
    kinds = [group["kind"] for group in groups for _ in group["responses"]]
    firsts = range(0, len(samples), batch)
    counts = [own for first in firsts for own in replay(drafter, samples[first : first + batch], first)]
    by_kind = {kind: [own for own, its in zip(counts, kinds, strict=True) if its == kind] for kind in kinds}
    return figures(counts) | {kind: figures(own)["tokens a step"] for kind, own in by_kind.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=3, help="num_speculative_tokens")
    depth = parser.parse_args().depth
    groups = json.loads((FOLDER / "granite-samples.json").read_text())["results"]
    samples = [(group["prompt"], response) for group in groups for response in group["responses"]]
    lengths, size = sorted(len(response) for _, response in samples), len(groups[0]["responses"])
    print(f"{len(lengths)} responses, {sum(lengths)} tokens: shortest {lengths[0]}, median", lengths[len(lengths) // 2])
    print(f"{lengths.count(lengths[-1])} have the greatest length, {lengths[-1]}")
    cases = {
        "ngram, 5 tokens": (Ngrams(depth, 5, 5), size),
        "ngram, 2 to 4 tokens": (Ngrams(depth, 2, 4), size),
        "ours, a batch of 1": (Late(depth, 1024), 1),
        "ours, a group without sharing": (Alone(depth, 1024), size),
        "ours, a group": (Late(depth, 1024), size),
        "ours, all groups": (Late(depth, 1024), len(samples)),
    }
    results = {name: measure(drafter, groups, batch) for name, (drafter, batch) in cases.items()}
    for name, own in results.items():
        print(f"{name:30}", *(f"{value:.2f} {figure}," for figure, value in own.items()))
    save("draft-acceptance", results)
    replay(tracer := Tracer([response for _, response in samples]), samples)
    save("draft-trace", tracer.traces)


if __name__ == "__main__":
    main()
