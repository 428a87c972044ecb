"""vLLM's decode and prefill at Qwen3-30B-A3B's shape: ours beside stock BF16 and FP8.

As many arms as fit the GPU start side by side. Then they are timed in turn, with the GPU otherwise idle.
"""

import argparse
import contextlib
import multiprocessing
import sys
import time

import generation_arm
import gpu_lock
import torch
from qwen3 import make_config
from results import save

from nvfp4_plugins import ExecutionSpec, record

# The bytes of an expert weight and of a cached value, which only size the cache and decide which arms start together.
ARMS = {"nvfp4": (0.8, 2), "fp8": (1, 2), "bf16": (2, 2), "fp8-cache": (1, 1), "minite": (0.6, 2)}
OURS, BASELINES = ("nvfp4", "minite"), ("bf16", "fp8")
SHORT = (1, 1024), (8, 1024), (64, 1024), (128, 1024), (256, 512)
LONG = (32, 8192), (8, 32768)
START_LIMIT, FIGURE_LIMIT = 300, 120
MAX_MODEL_LEN = 33024


def arm_arguments(name, config):
    # What verl's rollout.quantization=fp8 gives vLLM.
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(config.num_hidden_layers)]
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    fp8 = {"quantization": "fp8", "hf_overrides": {"quantization_config": {**blocks, "ignored_layers": routers}}}
    minite = {record.KEY: record.make_record(ExecutionSpec.preset("minite"))}
    return {
        "nvfp4": {"quantization": record.METHOD},
        "minite": {"quantization": record.METHOD, "hf_overrides": minite},
        "bf16": {},
        "fp8": fp8,
        "fp8-cache": {**fp8, "kv_cache_dtype": "fp8"},
    }[name]


def cache_bytes(name, config, options):
    cases = [*options.decode, *options.prefill, *options.profile]
    tokens = max(MAX_MODEL_LEN, *(batch * (context + 192) for batch, context in cases)) + 4096
    return tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * ARMS[name][1]


def engine_arguments(name, config, options):
    batches = sorted({batch for batch, _ in [*options.decode, *options.profile]} or {1})
    # Stock's default graphs end at 512 tokens, so of those only the timed batches' are used. Ours also serve prefill.
    every_graph = options.all_graphs or name in OURS
    return {
        "logprobs_mode": "processed_logprobs",  # as verl asks
        "max_model_len": MAX_MODEL_LEN,
        "max_num_seqs": max(256, *batches),
        "kv_cache_memory_bytes": cache_bytes(name, config, options),
        "gpu_memory_utilization": 0.01,  # with a given cache size, it only checks that this much is free
        **({} if every_graph else {"compilation_config": {"cudagraph_capture_sizes": batches}}),
        **arm_arguments(name, config),
    }


def waves(config, options):
    """Groups the arms so that each group's weights, caches and activations fit the GPU."""
    experts = config.num_hidden_layers * config.num_experts * 3 * config.hidden_size * config.moe_intermediate_size
    groups, total = [], torch.cuda.get_device_properties(0).total_memory

    def size(name):
        return experts * ARMS[name][0] + cache_bytes(name, config, options) + (8 << 30)

    for name in options.arms:
        if group := next((group for group in groups if sum(map(size, [*group, name])) < total), None):
            group.append(name)
        else:
            groups.append([name])
    return groups


class Arm:
    def __init__(self, name, config, options):
        spawn = multiprocessing.get_context("spawn")
        self.name, (self._pipe, theirs) = name, spawn.Pipe()
        arguments = name, config, engine_arguments(name, config, options), options, theirs
        self._process = spawn.Process(target=generation_arm.run, args=arguments)
        self._process.start()
        theirs.close()

    def proceed(self):
        with contextlib.suppress(OSError):
            self._pipe.send(None)

    def receive(self, seconds):
        """Its next message, or None if it has ended or hangs."""
        with contextlib.suppress(EOFError, OSError):
            if self._pipe.poll(max(0, seconds)):
                return self._pipe.recv()
            self._process.kill()
        self._process.join(20)
        self.stop()
        return None

    def stop(self):
        """Returns whether it had finished."""
        self._process.kill()
        self._process.join()
        return self._process.exitcode == 0


def time_wave(arms, results):
    with gpu_lock.shared():
        deadline = time.monotonic() + START_LIMIT
        for arm in arms:
            arm.proceed()
        for arm in arms:
            if facts := arm.receive(deadline - time.monotonic()):
                results[arm.name] = {**facts, "decode ms": {}, "prefill ms": {}}
                print(f"{arm.name}:", ", ".join(f"{key} {value:.3g}" for key, value in facts.items()), flush=True)
                if not facts["drift"] < 0.3:
                    print(f"{arm.name}: its hidden states have drifted, so it may reach fewer experts", flush=True)
    with gpu_lock.exclusive():
        for arm in arms:
            arm.proceed()
            while figure := arm.receive(FIGURE_LIMIT):
                kind, case, milliseconds = figure
                results[arm.name][kind][case] = milliseconds
                print(f"{arm.name}: {case}, {kind} {milliseconds:.2f}", flush=True)
                save("generation", results)


def print_table(results, kind):
    ours = [name for name in OURS if name in results]
    print(f"\n{kind:>12}", *(f"{name:>10}" for name in results), " speed against the faster of BF16 and FP8")
    for case in dict.fromkeys(case for result in results.values() for case in result[kind]):
        times = {name: result[kind][case] for name, result in results.items() if case in result[kind]}
        compared = [name for name in ours if {name, *BASELINES} <= set(times)]
        ratios = (f" {name} {min(times[stock] for stock in BASELINES) / times[name]:.2f}x" for name in compared)
        print(f"{case:>12}", *(f"{times[name]:10.2f}" if name in times else " " * 10 for name in results), *ratios)


def case(text):
    batch, context = map(int, text.split("x"))
    if context + 192 > MAX_MODEL_LEN:
        raise argparse.ArgumentTypeError(f"the longest context is {MAX_MODEL_LEN - 192}")
    return batch, context


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = {"nargs": "*", "type": case, "metavar": "BATCHxCONTEXT"}
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=[name for name in ARMS if name != "minite"])
    parser.add_argument("--short", action="store_true", help="leaves the long contexts out of the default cases")
    parser.add_argument("--decode", **cases)
    parser.add_argument("--prefill", **cases)
    parser.add_argument("--profile", **cases, default=[], help="prints the kernels of these decode steps")
    parser.add_argument("--profile-prefill", nargs="*", type=int, default=[], metavar="CONTEXT")
    parser.add_argument("--all-graphs", action="store_true", help="stock also captures the sizes that no case uses")
    parser.add_argument("--layers", type=int, default=48)
    options = parser.parse_args()
    long = () if options.short else LONG
    options.decode = [*SHORT, *long] if options.decode is None else options.decode
    options.prefill = [(1, 1024), (64, 1024), *long] if options.prefill is None else options.prefill
    return options


def main():
    options, results = parse_arguments(), {}
    config = make_config(options.layers)
    arms = {name: Arm(name, config, options) for name in options.arms}
    try:
        for wave in waves(config, options):
            time_wave([arms[name] for name in wave], results)
    finally:
        failed = [name for name, arm in arms.items() if not arm.stop()]
        for kind in ("decode ms", "prefill ms"):
            print_table(results, kind)
    sys.exit(f"these arms failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
