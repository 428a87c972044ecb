"""vLLM's decode, prefill and a whole rollout at Qwen3-30B-A3B's shape: ours beside stock BF16 and FP8.

All arms compile side by side. As many as fit the GPU then load, and are timed in turn with the GPU otherwise idle.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time

import generation_arm
import gpu_lock
import torch
from qwen3 import TOY, make_config
from results import save
from rollout import SEQUENCES, Rollout

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.standins.environment import VLLM_ON_CPU

# The bytes of an expert weight and of a cached value, which only size the cache and decide which arms start together.
ARMS = {
    "nvfp4": (0.8, 2),
    "fast": (0.6, 1.07),
    "fp8": (1, 2),
    "fp8-cache": (1, 1),
    "bf16": (2, 2),
    "nvfp4-cache": (0.8, 1.07),
    "minite": (0.6, 2),
}
OURS = {
    "nvfp4": ExecutionSpec(),
    "nvfp4-cache": ExecutionSpec(kv_cache="int8"),
    "fast": ExecutionSpec.preset("fast"),
    "minite": ExecutionSpec.preset("minite"),
}
# Each is compared with the faster of the stock arms whose cache has as many bits.
BASELINES = {name: ("fp8-cache",) if spec.kv_cache == "int8" else ("bf16", "fp8") for name, spec in OURS.items()}
DECODE = (32, 8192), (8, 32768), (1, 1024), (8, 1024), (64, 1024), (128, 1024), (256, 512)
PREFILL = (4, 8192), (1, 32768), (1, 1024), (32, 1024)
KINDS = "decode ms", "prefill ms", "rollout s"
LONG, MAX_MODEL_LEN = 4096, 33024
FIGURE_LIMIT, ROLLOUT_LIMIT = 60, 240
ROLLOUT_GUESS, WAVE_GUESS = 100, 60
"""Seconds that `--seconds` allows for a rollout that was not sampled, and for each wave that is still to come."""
OVERHEAD = 8 << 30
"""An engine's dense weights, activations and graphs. A stock engine holds as much while it waits for its wave."""
BEGAN = time.monotonic()


def say(text):
    print(f"{time.monotonic() - BEGAN:5.0f} s  {text}", flush=True)


def figures_of(name, options):
    """An arm's kinds and cases, in the order in which they are timed."""

    def chosen(kind, cases, arms, long):
        return [(kind, case) for case in cases if name in arms and (case[1] >= LONG) == long]

    rollouts = {"sampled": options.sampled_rollout_arms, "whole": options.rollout_arms}
    return [
        *chosen("decode ms", options.decode, options.long_decode_arms, long=True),
        *chosen("prefill ms", options.prefill, options.long_prefill_arms, long=True),
        *(("rollout s", case) for case, arms in rollouts.items() if name in arms),
        *chosen("decode ms", options.decode, options.short_arms, long=False),
        *chosen("prefill ms", options.prefill, options.short_arms, long=False),
        # Last, as the profiler slows every later launch.
        *(("profiled decode ms", case) for case in options.profile),
        *(("profiled prefill ms", (1, context)) for context in options.profile_prefill),
    ]


def arm_arguments(name, config):
    if name in OURS:
        return {"quantization": record.METHOD, "hf_overrides": {record.KEY: record.make_record(OURS[name])}}
    # What verl's rollout.quantization=fp8 gives vLLM.
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(config.num_hidden_layers)]
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    fp8 = {"quantization": "fp8", "hf_overrides": {"quantization_config": {**blocks, "ignored_layers": routers}}}
    return {"bf16": {}, "fp8": fp8, "fp8-cache": {**fp8, "kv_cache_dtype": "fp8"}}[name]


def cache_bytes(name, config, options):
    cases = [*options.rollout.peaks(), *(case for kind, case in figures_of(name, options) if kind != "rollout s")]
    tokens = max(MAX_MODEL_LEN, *(batch * (context + 192) for batch, context in cases)) + 4096
    return int(tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * ARMS[name][1])


def graph_sizes(name, options):
    """vLLM's own sizes as far as the rollout's batch, and those of the cases. Only ours go beyond 512 tokens."""
    figures = figures_of(name, options)
    batches = (case[0] for kind, case in figures if "decode" in kind)
    prefills = (case[0] * case[1] for kind, case in figures if "prefill" in kind)
    largest = 2048 if name in OURS else 512
    return sorted({1, 2, 4, *range(8, SEQUENCES + 1, 8), *batches, *(size for size in prefills if size <= largest)})


def engine_arguments(name, config, options):
    graphs = {"compilation_config": {"cudagraph_capture_sizes": graph_sizes(name, options)}}
    return {
        "logprobs_mode": "processed_logprobs",  # as verl asks
        "max_model_len": MAX_MODEL_LEN,
        "max_num_seqs": max([256, *(batch for batch, _ in [*options.decode, *options.profile])]),
        "kv_cache_memory_bytes": cache_bytes(name, config, options),
        "gpu_memory_utilization": 0.01,  # with a given cache size, it only checks that this much is free
        "enforce_eager": not torch.cuda.is_available(),
        **({} if options.all_graphs else graphs),
        **arm_arguments(name, config),
    }


def waves(config, options, memory):
    """Groups the arms so that each group fits the GPU, beside the stock arms that wait."""
    experts = config.num_hidden_layers * config.num_experts * 3 * config.hidden_size * config.moe_intermediate_size
    groups, left = [], list(options.arms)

    def size(group):
        own = sum(experts * ARMS[name][0] + cache_bytes(name, config, options) + OVERHEAD for name in group)
        return own + OVERHEAD * len(set(left) - set(group) - set(OURS))

    while left:
        group = left[:1]
        for name in left[1:]:
            group += [name] if size([*group, name]) < memory else []
        groups.append(group)
        left = [name for name in left if name not in group]
    return groups


class Arm:
    def __init__(self, name, config, options):
        spawn = multiprocessing.get_context("spawn")
        self.name, self.figures, (self._pipe, theirs) = name, figures_of(name, options), spawn.Pipe()
        arguments = name, config, engine_arguments(name, config, options), options, self.figures, theirs
        self._process = spawn.Process(target=generation_arm.run, args=arguments)
        self._process.start()
        theirs.close()

    def send(self, message=None):
        with contextlib.suppress(OSError):
            self._pipe.send(message)

    def receive(self, seconds):
        """Its next message, or None if it has ended or hangs."""
        with contextlib.suppress(EOFError, OSError):
            if self._pipe.poll(max(0, seconds)):
                return self._pipe.recv()
        self.stop()
        return None

    def stop(self):
        self._process.kill()
        self._process.join()


def start_wave(wave, compiling, options, results):
    """Returns the arms that have started. Nothing is timed while others compile."""
    deadline = time.monotonic() + options.start_limit
    for arm in [*compiling, *wave]:
        arm.send()
    for arm in compiling:
        say(f"{arm.name}: {'is ready to load' if arm.receive(deadline - time.monotonic()) else 'failed to compile'}")
    for arm in wave:
        if not (facts := arm.receive(deadline - time.monotonic())):
            say(f"{arm.name}: failed to start")
            continue
        results[arm.name] = {**facts, **{kind: {} for kind in KINDS}}
        say(f"{arm.name}: " + ", ".join(f"{key} {round(value, 2)}" for key, value in facts.items()))
        if not facts["drift"] < 0.3:
            say(f"{arm.name}: its hidden states have drifted, so it may reach fewer experts")
    return [arm for arm in wave if arm.name in results]


def time_arm(arm, results, deadline):
    """Returns whether every figure was taken."""
    own, complete = results[arm.name], True
    for kind, case in arm.figures:
        label = case if kind == "rollout s" else "{} x {}".format(*case)
        if case == "whole" and time.monotonic() + own[kind].get("sampled", ROLLOUT_GUESS) > deadline:
            figure = "left out, as it would not end within --seconds"
        else:
            arm.send((kind, case))
            figure = arm.receive(ROLLOUT_LIMIT if case == "whole" else FIGURE_LIMIT)
        if isinstance(figure, float):
            own.setdefault(kind, {})[label] = figure
            save("generation", results)
            say(f"{arm.name}: {label}, {kind} {figure:.2f}")
        else:
            complete = False
            say(f"{arm.name}: {label}, {kind}: {figure or 'the engine has ended'}")
    arm.stop()
    return complete


def print_table(results, kind):
    print(f"\n{kind:>12}", *(f"{name:>11}" for name in results))
    for case in dict.fromkeys(case for result in results.values() for case in result[kind]):
        times = {name: result[kind][case] for name, result in results.items() if case in result[kind]}
        ratios = []
        for name in (name for name in OURS if name in times):
            if stock := [baseline for baseline in BASELINES[name] if baseline in times]:
                ratios.append(f" {name} {min(map(times.get, stock)) / times[name]:.2f}x min({', '.join(stock)})")
        print(f"{case:>12}", *(f"{times[name]:11.2f}" if name in times else " " * 11 for name in results), *ratios)


def case(text):
    batch, context = map(int, text.split("x"))
    if context + 192 > MAX_MODEL_LEN:
        raise argparse.ArgumentTypeError(f"the longest context is {MAX_MODEL_LEN - 192}")
    return batch, context


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    cases, arms = {"nargs": "*", "type": case, "metavar": "BATCHxCONTEXT"}, {"nargs": "*", "metavar": "ARM"}
    arms["choices"], whole = ARMS, [name for name in ARMS if name != "nvfp4-cache"]
    add = parser.add_argument
    add("--arms", nargs="+", choices=ARMS, default=[name for name in ARMS if name != "minite"], help="in this order")
    add("--long-decode-arms", **arms, default=list(ARMS), help=f"those that decode at contexts from {LONG}")
    add("--long-prefill-arms", **arms, default=["nvfp4", "minite", "bf16", "fp8"])
    add("--short-arms", **arms, default=whole, help="those that decode and prefill at shorter contexts")
    add("--rollout-arms", **arms, default=whole, help="those that run the whole rollout, in 1 to 2 minutes each")
    add("--sampled-rollout-arms", **arms, default=[], help="those that estimate it from 5 in 100 of its steps")
    add("--short", action="store_true", help="leaves out the long contexts and the rollout")
    add("--decode", **cases, default=DECODE)
    add("--prefill", **cases, default=PREFILL)
    add("--lengths", nargs=3, type=int, default=(256, 2500, 8192), metavar=("PROMPT", "MEDIAN", "CAP"))
    add("--memory", type=float, default=68, help="GiB for each arm's weights and cache in the rollout")
    add("--profile", **cases, default=[], help="prints the kernels of these decode steps")
    add("--profile-prefill", nargs="*", type=int, default=[], metavar="CONTEXT")
    add("--all-graphs", action="store_true", help="also captures the sizes that no case uses")
    add("--seconds", type=float, default=float("inf"), help="leaves out whole rollouts that would end the run later")
    add("--start-limit", type=float, default=240, help="seconds after which an arm that has not started is left out")
    add("--layers", type=int, default=48)
    add("--toy", action="store_true", help="tiny widths, to rehearse on a CPU")
    options = parser.parse_args()
    options.rollout = Rollout(*options.lengths)
    if options.short:
        options.long_decode_arms = options.long_prefill_arms = options.rollout_arms = []
    return options


def main():
    options, results, complete = parse_arguments(), {}, []
    config = make_config(options.layers, **TOY if options.toy else {})
    if not torch.cuda.is_available():
        os.environ.update(VLLM_ON_CPU)
    arms = {name: Arm(name, config, options) for name in options.arms}
    try:
        memory = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
        groups = waves(config, options, memory)
        say(f"the waves are {groups}")
        for number, group in enumerate(groups, 1):
            with gpu_lock.shared():
                compiling = list(arms.values()) if number == 1 else []
                started = start_wave([arms[name] for name in group], compiling, options, results)
            with gpu_lock.exclusive():
                deadline = BEGAN + options.seconds - WAVE_GUESS * (len(groups) - number)
                complete += [arm.name for arm in started if time_arm(arm, results, deadline)]
    finally:
        for arm in arms.values():
            arm.stop()
        for kind in KINDS:
            print_table(results, kind)
    missing = [name for name in arms if name not in complete]
    sys.exit(f"these arms lack figures: {', '.join(missing)}" if missing else 0)


if __name__ == "__main__":
    main()
