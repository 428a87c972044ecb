"""Whole verl steps at Qwen3-30B-A3B's widths, with 32 responses and 4 updates: ours beside stock BF16 and FP8.

The runs start side by side, and each takes a short first step that compiles. Then they are timed in turn. Every learner
keeps its weights in BF16. A run that waits holds no weights, so 18 layers fit an H200.
"""

import argparse
import contextlib
import runpy
import sys
import threading
import time
from pathlib import Path
from statistics import mean, median

import gpu_lock
from qwen3 import TOY, make_config
from results import save
from side_by_side import QUICKSTART, VerlRun, describe_model, scratch_folder

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
ENGINE = f"+{ROLLOUT}.engine_kwargs.vllm"
STOCK = [f"{ACTOR}.fsdp_config.use_torch_compile=True"]  # verl's default, for the entropy
FP8 = [*STOCK, f"{ROLLOUT}.quantization=fp8"]
OURS = ["--plugin=nvfp4"]
ARMS = {
    "nvfp4": OURS,
    "fast": [*OURS, "--nvfp4", "preset=fast"],
    "fp8": FP8,
    "bf16": STOCK,
    "fp8-cache": [*FP8, f"{ENGINE}.kv_cache_dtype=fp8"],
    "nvfp4-own-ratio": [*OURS, "--nvfp4", "ratio=own"],
}
BASELINES = "bf16", "fp8"
PROMPTS, SAMPLES, UPDATES = 8, 4, 4
"""vLLM takes about 3 ms of CPU time for a step of so many responses. The GPU takes as long from about 18 layers."""
STAGES = {
    "step": "timing_s/step",
    "rollout": "timing_s/gen",
    "scoring": "timing_s/old_log_prob",
    "updates": "timing_s/update_actor",
    "of which ratio passes": "nvfp4/ratio_pass_seconds",
    "sync": "timing_s/update_weights",
    "GPU busy in rollout, %": "busy",
}
POLL = 0.1
"""As with the plugin. Stock verl's 2 seconds would round every rollout's time up."""
STEP_LIMIT = 120
BEGAN = time.monotonic()


def say(text):
    print(f"{time.monotonic() - BEGAN:5.0f} s  {text}", flush=True)


class Utilization(threading.Thread):
    """The share of the time in which the GPU runs a kernel, as its driver reports it."""

    def __init__(self):
        super().__init__(daemon=True)
        self._samples = []
        self.start()

    def run(self):
        from vllm.third_party import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
            while True:
                self._samples.append((time.time(), pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu))
                time.sleep(0.2)

    def in_rollout(self, step):
        """Without its first second, as each sample looks back by up to that much."""
        shares = [share for at, share in self._samples if 1 < at - step["began"] < step[STAGES["rollout"]]]
        return {"busy": mean(shares)} if shares else {}


def launch(name, model, config, options):
    libraries, sequences = ["in_rounds", "random_learner"], PROMPTS * SAMPLES
    if OURS[0] not in ARMS[name]:
        libraries += ["stock_verl", *([] if options.stock_server else ["stock_server"])]
    token_bytes = config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    return [
        f"{MODEL}.path={model}",
        f"{MODEL}.external_lib=[{','.join(libraries)}]",
        f"trainer.total_training_steps={1 + options.steps}",
        f"data.train_batch_size={PROMPTS}",
        f"data.max_response_length={options.tokens}",
        f"{ROLLOUT}.n={SAMPLES}",
        f"{ROLLOUT}.ignore_eos=True",
        f"{ROLLOUT}.tensor_model_parallel_size=1",
        f"{ROLLOUT}.max_model_len={options.tokens + 64}",
        f"{ROLLOUT}.max_num_seqs={sequences}",
        f"{ROLLOUT}.cudagraph_capture_sizes=[8,16,{sequences}]",
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes={8 if options.toy else 2048}",
        f"{ENGINE}.kv_cache_memory_bytes={sequences * (options.tokens + 192) * token_bytes}",
        f"{ACTOR}.ppo_mini_batch_size={PROMPTS // UPDATES}",
        f"{ACTOR}.ppo_max_token_len_per_gpu={16384 + 512}",  # with room for the prompts
        f"{ACTOR}.fsdp_config.model_dtype=bf16",
        f"{ACTOR}.optim.lr=1e-6",
        # Without FlashAttention, stock verl would attend over a packed batch with a dense mask.
        f"{MODEL}.use_remove_padding=False",
        *ARMS[name],
    ]


def start(folder, arguments, options):
    folder.mkdir()
    (folder / "warm-up").write_text(str(min(options.tokens // 4, 512)))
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


def take_step(run, number, results, utilization=None):
    run.tell(f"go.{number}")
    wait_until(lambda: run.read(f"step.{number}") or not run.running(), time.monotonic() + STEP_LIMIT)
    if not (metrics := run.read(f"step.{number}")):
        return give_up(run, results)
    results[run.name]["steps"].append(metrics | (utilization.in_rollout(metrics) if utilization else {}))
    step = results[run.name]["steps"][-1]
    stages = (f"{stage} {step[key]:.2f}" for stage, key in STAGES.items() if key in step)
    gap = f", gap {step['nvfp4/logprob_gap_max']:g}" if "nvfp4/logprob_gap_max" in step else ""
    say(f"{run.name}, step {number} of {step['response_length/mean']:.0f} tokens: {', '.join(stages)}{gap}")
    save("verl_step", results)


def warm_up(runs, results, deadline):
    """One at a time, as the GPU has no room for more gradients."""
    waiting = list(runs)

    def settled():
        return [run for run in waiting if run.read("started") or not run.running()]

    while waiting:
        wait_until(settled, deadline)
        waiting.remove(run := (settled() or waiting)[0])
        if run.read("started"):
            say(f"{run.name} has started")
            take_step(run, 1, results)
        else:
            give_up(run, results)


def print_table(results):
    """The median of each run's steps after its first, and their range."""
    timed = {name: result["steps"][1:] for name, result in results.items() if result["steps"][1:]}

    def row(title, cells):
        print(f"{title:>23}", *(f"{cell:>23}" for cell in cells))

    def spread(values):
        return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})" if values else ""

    row("seconds", timed)
    for stage, key in STAGES.items():
        row(stage, (spread([step[key] for step in steps if key in step]) for steps in timed.values()))
    whole = {name: median(step[STAGES["step"]] for step in steps) for name, steps in timed.items()}
    if stock := [name for name in BASELINES if name in whole]:
        row(f"speed: min({', '.join(stock)})", (f"{min(map(whole.get, stock)) / own:.2f}x" for own in whole.values()))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--arms", nargs="+", choices=ARMS, default=["nvfp4", "fast", "fp8", "bf16"], help="timed in this order")
    add("--layers", type=int, default=18)
    add("--tokens", type=int, default=2048, help="of each response")
    add("--steps", type=int, default=3, help="that are timed")
    add("--stock-server", action="store_true", help="stock keeps verl's own loop in the vLLM server, which is slower")
    add("--wait-for", type=Path, metavar="FILE", help="the runs import, and load the model once this file exists")
    add("--start-limit", type=float, default=300, help="seconds after which a run that has not started is left out")
    add("--toy", action="store_true", help="tiny widths, to rehearse on a CPU")
    return parser.parse_args()


def main():
    options, runs = parse_arguments(), []
    config = make_config(options.layers, **TOY if options.toy else {})
    results = {name: {"layers": options.layers, "tokens": options.tokens, "steps": []} for name in options.arms}
    with scratch_folder() as scratch:
        describe_model(model := Path(scratch, "model"), config)
        try:
            runs += (start(Path(scratch, name), launch(name, model, config, options), options) for name in options.arms)
            utilization = Utilization()
            wait_until(lambda: not options.wait_for or options.wait_for.exists(), float("inf"))
            with gpu_lock.shared():
                for run in runs:
                    run.tell("written")
                warm_up(runs, results, time.monotonic() + options.start_limit)
            with gpu_lock.exclusive():
                for run in runs:
                    for number in range(2, 2 + options.steps):
                        if run.running():
                            take_step(run, number, results, utilization)
                    run.stop()
        finally:
            for run in runs:
                run.stop()
            print_table(results)
    return int(any(len(result["steps"]) <= options.steps for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
