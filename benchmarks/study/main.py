"""The learning study: `benchmarks/study.sh`. It skips what its folder already holds, so a cut run can go on."""

import argparse
import json
import multiprocessing
import os
import sys
from pathlib import Path

from arms import ARMS, Settings
from task import Task

TASKS = Task(97, 6), Task(100, 8), Task(53, 8), Task(31, 8)
LEARNING_RATES = 1e-5, 3e-5, 1e-4, 3e-4
SMALLEST = {"task": Task(7, 1), "seeds": (1, 2), "rollouts": 2, "samples": 16, "group": 4, "held_out": 16}
CORES = len(os.sched_getaffinity(0))
AT_ONCE = 2 * CORES
"""Each process holds an engine, and all arms at once would not fit a small machine's memory."""


def _pretrain(*arguments):
    from pretrain import pretrain

    pretrain(*arguments)


def _run_arm(*arguments):
    from grpo import run_arm

    run_arm(*arguments)


def side_by_side(function, jobs):
    """A process for each job. Returns whether all succeeded."""
    processes = [multiprocessing.get_context("spawn").Process(target=function, args=job) for job in jobs]
    for number, process in enumerate(processes):
        if number >= AT_ONCE:
            processes[number - AT_ONCE].join()
        os.environ["VLLM_PORT"] = str(10000 + 10 * number)  # engines that each pick a free port collide
        process.start()
    for process in processes:
        process.join()
    return not any(process.exitcode for process in processes)


def read(results):
    return [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []


def run(cases, folder, results):
    """`cases` are pairs of an arm's name and its settings. Returns whether all their runs finished."""
    models = {folder / settings.task.name: settings for _, settings in cases}
    new = [(settings, model) for model, settings in models.items() if not (model / "model.safetensors").exists()]
    learned = side_by_side(_pretrain, new)
    done, jobs = [(row["arm"], row["settings"], row["seed"]) for row in read(results)], []
    for name, settings in cases:
        runs = [(settings, seed) for seed in settings.seeds if (name, settings.identity, seed) not in done]
        if runs and (model := folder / settings.task.name).exists():
            # An arm with more rollouts takes longer, so it gets more processes. So do all arms if cores are left over.
            ways = min(len(runs), max(CORES // len(cases), 1 if ARMS[name].updates > 1 else 2))
            jobs += [(name, model, runs[first::ways], results) for first in range(ways)]
    return side_by_side(_run_arm, jobs) and learned


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("outputs/study"))
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS), metavar="ARM")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="SEED", help="default: 1 to 5")
    parser.add_argument("--choose", action="store_true", help="try the tasks and learning rates, on BF16 alone")
    parser.add_argument("--rehearse", action="store_true", help="at a size that a CPU finishes, and that shows nothing")
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    settings = Settings(**SMALLEST, layers=1, solved=0.1) if arguments.rehearse else Settings()
    settings = settings._replace(seeds=tuple(dict.fromkeys(arguments.seeds or settings.seeds)))
    if arguments.choose:
        tried = [settings._replace(task=task, learning_rate=r, seeds=(100,)) for task in TASKS for r in LEARNING_RATES]
        return not run([("BF16", each) for each in tried], folder, folder / "choice.jsonl")

    from report import write_report

    finished = run([(name, settings) for name in dict.fromkeys(arguments.arms)], folder, folder / "runs.jsonl")
    write_report([row for row in read(folder / "runs.jsonl") if row["settings"] == settings.identity], folder)
    return not finished


if __name__ == "__main__":
    sys.exit(main())
