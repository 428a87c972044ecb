"""Min-p, top-k and top-p over Qwen3's vocabulary, in microseconds: for a decode step, and for a learner's token."""

import argparse
import functools

import gpu_lock
import torch
from results import save
from timing import microseconds

from nvfp4_plugins.ops import strict, truncation
from nvfp4_plugins.truncation import Truncation

VOCABULARY, ROWS, TOKENS = 151936, 64, 1024
CASES = Truncation(top_p=0.95), Truncation(top_k=20), Truncation(top_k=20, top_p=0.95)


def logits(rows, kind):
    """BF16. The search takes longest on a random model's flat rows. A trained model's have a few leaders near 25."""
    noise = torch.randn(rows, VOCABULARY, device="cuda")
    if kind == "flat":
        return noise.bfloat16()
    leaders = torch.randint(VOCABULARY, (rows, 64), device="cuda")
    return (3 * noise).scatter(1, leaders, 25 - 12 * torch.rand(rows, 64, device="cuda").sqrt()).bfloat16()


def in_sampler(x, case):
    """The truncation works in place, so each call starts from a copy, whose time is taken off."""
    settings, target = {name: torch.full((len(x),), value, device="cuda") for name, value in case.items()}, x.float()
    return microseconds(lambda: truncation.truncate(target.copy_(x), **settings)) - microseconds(
        lambda: target.copy_(x)
    )


def measure():
    results = {}
    for kind in ("peaked", "flat"):
        x = logits(TOKENS, kind)
        labels = x.argmax(1)
        untruncated = microseconds(functools.partial(strict.score, x, labels))
        results[f"{kind}, untruncated"] = {"learner_per_token": untruncated / TOKENS}
        for case in CASES:
            results[f"{kind}, {case}"] = {
                f"sampler_{ROWS}_rows": in_sampler(x[:ROWS], case.settings()),
                "learner_per_token": microseconds(functools.partial(truncation.scorer(case), x, labels)) / TOKENS,
            }
    for name, row in results.items():
        print(f"{name:>30}", *(f"{key} {value:.2f}" for key, value in row.items()), flush=True)
    return results


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with gpu_lock.exclusive():
        save("truncation", measure())


if __name__ == "__main__":
    main()
