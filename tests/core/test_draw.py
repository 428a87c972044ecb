import torch

from nvfp4_plugins.ops.draw import draw

CRITICAL = 43.8
"""Chi-squared with 19 degrees of freedom exceeds it once in 1,000."""


def test_tokens_follow_the_softmax():
    torch.manual_seed(0)
    logits, rows = torch.randn(20), 50_000
    counts = draw(logits.repeat(rows, 1))[0].bincount(minlength=20)

    def chi_squared(temperature):
        expected = rows * (logits / temperature).softmax(-1)
        return ((counts - expected) ** 2 / expected).sum()

    assert chi_squared(1) < CRITICAL < chi_squared(1.05)
