"""The rollout that `generation.py` times: 8 prompts with 8 samples each, whose lengths are log-normal."""

import math
import random
from statistics import NormalDist
from typing import NamedTuple

PROMPTS, SAMPLES, SPREAD = 8, 8, 0.7
SEQUENCES = PROMPTS * SAMPLES


class Rollout(NamedTuple):
    prompt: int
    median: int
    cap: int

    def lengths(self):
        """Evenly spaced quantiles in a seeded order, so that the median and the tail do not depend on luck."""
        quantiles = (NormalDist(0, SPREAD).inv_cdf((rank + 0.5) / SEQUENCES) for rank in range(SEQUENCES))
        lengths = [max(1, min(self.cap, round(self.median * math.exp(quantile)))) for quantile in quantiles]
        return random.Random(0).sample(lengths, SEQUENCES)

    def batch_at(self, step):
        return sum(length > step for length in self.lengths())

    def stretches(self, count):
        """Equal parts of the rollout: their steps, and the batch and the context at their middle."""
        steps = max(self.lengths()) / count
        middles = (int((part + 0.5) * steps) for part in range(count))
        return [(steps, self.batch_at(middle), self.prompt + middle) for middle in middles]

    def peaks(self):
        """The batch and the context just before each response ends. One of them needs the most cache."""
        return [(self.batch_at(length - 1), self.prompt + length) for length in self.lengths()]
