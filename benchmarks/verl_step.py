"""Whole verl steps at Qwen3-30B-A3B's widths, with 128 responses and 4 updates: ours beside stock BF16 and FP8.

The runs start side by side, and each takes a first step that compiles. Then they are timed in turn. All of them hold
their FP32 weights and their sampler on the GPU meanwhile: three runs of 4 layers fit an H200, or four of 3 layers.
"""

import argparse
import runpy
import sys
import time
from pathlib import Path

import gpu_lock
import torch
from qwen3 import make_config, make_model
from results import save
from side_by_side import QUICKSTART, VerlRun, describe_model, scratch_folder

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
ENGINE = f"+{ROLLOUT}.engine_kwargs.vllm"
STOCK = [f"{MODEL}.external_lib=[in_rounds,stock_verl]"]
FP8 = [*STOCK, f"{ROLLOUT}.quantization=fp8"]
OURS = [f"{MODEL}.external_lib=in_rounds", "--plugin=nvfp4"]
ARMS = {
    "nvfp4": OURS,
    "bf16": STOCK,
    "fp8": FP8,
    "fp8-cache": [*FP8, f"{ENGINE}.kv_cache_dtype=fp8"],
    "nvfp4-own-ratio": [*OURS, "--nvfp4", "ratio=own"],
}
BASELINES = "bf16", "fp8"
STAGES = {
    "step": "timing_s/step",
    "rollout": "timing_s/gen",
    "scoring": "timing_s/old_log_prob",
    "updates": "timing_s/update_actor",
    "of which ratio passes": "nvfp4/ratio_pass_seconds",
    "sync": "timing_s/update_weights",
}
POLL = 0.1
"""verl's 2 seconds would round every rollout's time up."""
STEP_LIMIT = 240
BEGAN = time.monotonic()


def say(text):
    print(f"{time.monotonic() - BEGAN:5.0f} s  {text}", flush=True)


def launch(model, options):
    cached_tokens = 128 * (options.tokens + 128)
    return [
        f"{MODEL}.path={model}",
        f"trainer.total_training_steps={1 + options.steps}",
        f"data.max_response_length={options.tokens}",
        f"{ROLLOUT}.ignore_eos=True",
        f"{ROLLOUT}.tensor_model_parallel_size=1",
        f"{ROLLOUT}.max_model_len={options.tokens + 64}",
        f"{ROLLOUT}.cudagraph_capture_sizes=[8,32,64,96,128]",
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=2048",
        f"{ENGINE}.kv_cache_memory_bytes={cached_tokens * options.layers * 2048}",
        f"{ACTOR}.ppo_mini_batch_size=4",
        f"{ACTOR}.optim.lr=1e-6",
        # Without FlashAttention, stock verl would attend over a packed batch with a dense mask.
        f"{MODEL}.use_remove_padding=False",
    ]


def start(folder, arguments):
    folder.mkdir()
    runpy.run_path(QUICKSTART / "echo_task.py")["write_prompts"](folder / "prompts.jsonl")
    return VerlRun(folder, arguments, POLL)


def wait_until(condition, deadline):
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def give_up(run, results):
    run.stop()
    results[run.name]["log"] = run.log()[-30000:]
    say(f"{run.name} has failed or is too slow. Its log ends:\n{run.log()[-2500:]}")
    save("verl_step", results)


def take_step(run, number, results):
    run.tell(f"go.{number}")
    wait_until(lambda: run.read(f"step.{number}") or not run.running(), time.monotonic() + STEP_LIMIT)
    if not (metrics := run.read(f"step.{number}")):
        return give_up(run, results)
    results[run.name]["steps"].append(metrics)
    stages = (f"{stage} {metrics[key]:.2f} s" for stage, key in STAGES.items() if key in metrics)
    say(f"{run.name}, step {number}: {', '.join(stages)}")
    save("verl_step", results)


def warm_up(runs, results, deadline):
    """One at a time, as the optimizer's state of only one fits the GPU."""
    waiting = list(runs)

    def settled():
        return [run for run in waiting if run.read("weights") or not run.running()]

    while waiting:
        wait_until(settled, deadline)
        waiting.remove(run := (settled() or waiting)[0])
        if run.read("weights"):
            say(f"{run.name} has started")
            run.tell("park.1")
            take_step(run, 1, results)
        else:
            give_up(run, results)


def print_table(results):
    """Each run's fastest step after its first."""
    timed = {name: result["steps"][1:] for name, result in results.items() if result["steps"][1:]}
    best = {name: min(steps, key=lambda step: step[STAGES["step"]]) for name, steps in timed.items()}
    print(f"\n{'seconds':>22}", *(f"{name:>15}" for name in best))
    for stage, key in STAGES.items():
        print(f"{stage:>22}", *(f"{step[key]:15.2f}" if key in step else " " * 15 for step in best.values()))
    if set(BASELINES) <= set(best):
        stock = min(best[name][STAGES["step"]] for name in BASELINES)
        print(f"{'against faster stock':>22}", *(f"{stock / step[STAGES['step']]:14.2f}x" for step in best.values()))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["nvfp4", *BASELINES])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=512, help="of each response")
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument("--start-limit", type=float, default=480, help="seconds after which a run is left out")
    return parser.parse_args()


def main():
    options, runs = parse_arguments(), []
    deadline = BEGAN + options.start_limit
    results = {name: {"layers": options.layers, "tokens": options.tokens, "steps": []} for name in options.arms}
    with scratch_folder() as scratch:
        model = Path(scratch, "model")
        describe_model(model, make_config(options.layers))
        try:
            runs += (start(Path(scratch, name), [*launch(model, options), *ARMS[name]]) for name in options.arms)
            with gpu_lock.shared():
                make_model(options.layers).save_pretrained(model)
                torch.cuda.empty_cache()
            # The runs import for a minute or more before they need the GPU, so another benchmark can have it.
            wait_until(lambda: any((run.folder / "waiting").exists() or not run.running() for run in runs), deadline)
            with gpu_lock.shared():
                say("the runs load the model")
                for run in runs:
                    run.tell("written")
                warm_up(runs, results, deadline)
            with gpu_lock.exclusive():
                for run in runs:
                    for number in range(2, 2 + options.steps):
                        if run.running():
                            take_step(run, number, results)
                    run.stop()
        finally:
            for run in runs:
                run.stop()
            print_table(results)
    return int(any(len(result["steps"]) <= options.steps for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
