"""Statistics of the log-probability gap, with intervals from a bootstrap over prompts.

Tokens of one prompt are not independent, so the bootstrap resamples whole prompts.
"""

from typing import Any

import numpy as np

DRAWS = 2000
CLIP_RANGE = (0.8, 1.28)
QUANTILES = {"p99": 0.99, "p99.9": 0.999, "max": 1.0}


class Gaps:
    """Each sampled token's learner log-probability minus the sampler's, and the prompt that it came from."""

    def __init__(self, differences: np.ndarray, prompts: np.ndarray, prompt_count: int, seed: int) -> None:
        # A NaN on either side is the worst gap of all.
        gaps = np.nan_to_num(np.abs(differences.astype(np.float64)), nan=np.inf, posinf=np.inf)
        inside = (differences >= np.log(CLIP_RANGE[0])) & (differences <= np.log(CLIP_RANGE[1]))
        order = np.argsort(-gaps, kind="stable")
        self.sizes, self._prompts = gaps[order], prompts[order]
        self._totals = [np.bincount(prompts, weights, prompt_count) for weights in (None, gaps, ~inside)]
        # With the same seed two runs get the same draws, so their statistics can be compared in pairs.
        draws = np.random.default_rng(seed).multinomial(prompt_count, [1 / prompt_count] * prompt_count, DRAWS)
        self.estimate = self._statistics(np.ones(prompt_count, dtype=int))
        self.draws = [self._statistics(counts) for counts in draws]

    def _statistics(self, counts: np.ndarray) -> dict[str, float]:
        tokens, gap, outside = (total[counts > 0] @ counts[counts > 0] for total in self._totals)
        # The quantiles almost always lie within the largest tenth of the gaps, so search that first.
        for end in (len(self.sizes) // 10 + 1, len(self.sizes)):
            seen = np.cumsum(counts[self._prompts[:end]])
            if seen[-1] > 0.01 * tokens + 1:
                break
        ranks = {name: tokens - np.ceil(round(share * tokens, 6)) + 1 for name, share in QUANTILES.items()}
        tail = {name: float(self.sizes[np.searchsorted(seen, rank)]) for name, rank in ranks.items()}
        return {"mean": float(gap / tokens), **tail, "outside_clip_fraction": float(outside / tokens)}

    def summary(self, minus: "Gaps | None" = None) -> dict[str, Any]:
        """The statistics with their 95% intervals, or their paired differences from another run's."""
        result: dict[str, Any] = {"intervals": {}}
        for name, value in self.estimate.items():
            draws = np.array([draw[name] for draw in self.draws])
            if minus is not None:
                value, draws = value - minus.estimate[name], draws - [draw[name] for draw in minus.draws]
            result[name] = value
            result["intervals"][name] = np.quantile(draws, [0.025, 0.975], method="nearest").tolist()
        return result

    def tail(self) -> list[tuple[float, float]]:
        """Points (gap, share of the tokens with at least that gap), for the plot."""
        ranks = np.unique(np.geomspace(1, len(self.sizes), 80).round().astype(int))
        points = ((float(self.sizes[rank - 1]), float(rank / len(self.sizes))) for rank in ranks)
        return [point for point in points if 0 < point[0] < np.inf]
