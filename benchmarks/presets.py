"""Each preset's KL from BF16 and its update noise on Granite, for the table in docs/alignment.md. It needs no GPU.

The samples and each finished row are saved, so an interrupted run continues where it stopped.
"""

import argparse
import functools
import time

import torch
from granite_gaps import MODEL
from results import FOLDER
from update_noise import PPO, draw

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.diagnosis.learner import Learner
from nvfp4_plugins.samplers.frozen import Sample

BASELINE = "BF16"
ARMS = {
    BASELINE: {"weight_scale": "none", "activation_scale": "none"},
    "default": {},
    "fast": {"preset": "fast"},
    "default-int8": {"kv_cache": "int8"},
    "w4a16": {"preset": "w4a16"},
    "minite": {"preset": "minite"},
    "miles": {"preset": "miles"},
}


def saved(path, compute):
    """What `compute` returns. It runs only if the file does not exist yet."""
    if not path.exists():
        start, partial = time.process_time(), path.with_suffix(".partial")
        torch.save(compute(), partial)
        partial.rename(path)
        print(f"{path.stem} took {time.process_time() - start:.0f} CPU seconds", flush=True)
    return torch.load(path)


def logits_of(learner, arm, samples):
    """A tensor of [responses, tokens, vocabulary], from the learner under strict alignment."""
    learner.use(ExecutionSpec.from_dict({**ARMS[arm], "alignment": "strict"}))
    return torch.stack([logits.cpu() for logits in learner.logits(samples)])


def compare(baseline, before, after, samples):
    """Each token's KL(BF16 || before) over the whole vocabulary, and the sampled token's log-ratio after the step."""
    kl, moved = [], []
    for sample, *logits in zip(samples, baseline, before, after):
        exact, old, new = (x.float().log_softmax(-1) for x in logits)
        kl.append((exact.exp() * (exact - old)).sum(-1))
        moved.append((new - old).gather(1, torch.tensor(sample.response)[:, None])[:, 0])
    return {"kl": torch.stack(kl), "log_ratio": torch.stack(moved)}


def figures(row):
    """The table's columns for each token."""
    ratio, (low, high) = row["log_ratio"].exp(), PPO
    return torch.stack([row["kl"], 100.0 * ((ratio < low) | (ratio > high)), row["log_ratio"].abs()])


def cells(columns):
    """Means with their standard errors. Those are taken over responses, as the tokens of one are not independent."""
    means = columns.mean(-1)
    errors = means.std(-1) / means.shape[-1] ** 0.5
    return " | ".join(f"{x:.{n}f} ± {error:.{n}f}" for x, error, n in zip(means.mean(-1), errors, (4, 1, 3)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--sequences", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--step", type=float, default=1e-6)
    arguments = parser.parse_args()
    model, size = arguments.model, (arguments.sequences, arguments.tokens)
    folder = FOLDER / "presets" / f"{model.replace('/', '_')}-{size[0]}x{size[1]}-{arguments.step:g}"
    folder.mkdir(parents=True, exist_ok=True)
    drawn = saved(folder / "samples.pt", lambda: [(each.prompt, each.response) for each in draw(model, *size)])
    samples = [Sample(prompt, response, []) for prompt, response in drawn]

    @functools.cache
    def learner(stepped):
        loaded = Learner(model)
        if stepped:
            loaded.take_step(arguments.step, seed=0)
        return loaded

    def measure(arm):
        baseline = saved(folder / "logits.pt", lambda: logits_of(learner(False), BASELINE, samples))
        before = baseline if arm == BASELINE else logits_of(learner(False), arm, samples)
        return compare(baseline, before, logits_of(learner(True), arm, samples), samples)

    rows = {}
    print("| Arm | KL from BF16 | Tokens outside PPO's range, % | Mean absolute log-ratio |")
    for arm in arguments.arms:
        rows[arm] = figures(saved(folder / f"{arm}.pt", functools.partial(measure, arm)))
        print(f"| {arm} | {cells(rows[arm])} |", flush=True)
    if {"fast", "default"} <= rows.keys():
        print(f"| fast minus default, paired | {cells(rows['fast'] - rows['default'])} |")


if __name__ == "__main__":
    main()
