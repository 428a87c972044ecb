"""vLLM's decode, prefill and a whole rollout at published models' shapes: ours beside stock BF16 and FP8.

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
from architectures import DEFAULT, LAYERS, expert_shape, make_config
from generation_cache import ROOM
from results import save
from rollout import SEQUENCES, Rollout

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.operands import delta_page_size
from nvfp4_plugins.standins.environment import VLLM_ON_CPU

# The bytes of an expert weight and of a cached value, which only decide which arms start together.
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
OTHER_MODELS = {
    "arms": ["nvfp4", "bf16", "fp8"],
    "decode": [(64, 1024), (64, 4096)],
    "prefill": [],
    "rollout_arms": [],
}
"""The defaults for any `--model` but Qwen3-30B-A3B alone."""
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
        *(("profiled decode ms", case) for case in options.profile if name in options.profile_arms),
        *(("profiled prefill ms", (1, length)) for length in options.profile_prefill if name in options.profile_arms),
    ]


def arm_arguments(name, config):
    if name in OURS:
        return {"quantization": record.METHOD, "hf_overrides": {record.KEY: record.make_record(OURS[name])}}
    fp8 = {"quantization": "fp8", "hf_overrides": {"quantization_config": fp8_settings(config)}}
    arguments = {"bf16": {}, "fp8": fp8, "fp8-cache": {**fp8, "kv_cache_dtype": "fp8"}}[name]
    if config.model_type == "qwen3_5_moe":  # FlashInfer's kernel, the default, serves only the prefill
        return {**arguments, "language_model_only": True, "additional_config": {"gdn_prefill_backend": "triton"}}
    return arguments


def fp8_settings(config):
    """What verl's rollout.quantization=fp8 gives vLLM. gpt-oss's widths do not fit blocks: it scales by tensor."""
    layers = range(config.get_text_config().num_hidden_layers)
    ignored = [f"model.layers.{layer}.mlp.gate" for layer in layers]
    if config.model_type == "qwen3_5_moe":  # these are narrower than a block
        ignored += [f"model.language_model.layers.{n}.linear_attn.in_proj_{part}" for n in layers for part in "ab"]
    blocks = {} if config.model_type == "gpt_oss" else {"weight_block_size": [128, 128]}
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", **blocks, "ignored_layers": ignored}


def has_rollout(name, options):
    return any(kind == "rollout s" for kind, _ in figures_of(name, options))


def cache_cases(name, options):
    """Each batch and context that the cache must hold."""
    cases = [case for kind, case in figures_of(name, options) if kind != "rollout s"]
    return [
        (1, MAX_MODEL_LEN),
        (SEQUENCES, 64),
        *cases,
        *(options.rollout.peaks() if has_rollout(name, options) else ()),
    ]


def memory_guess(name, config, options):
    """The bytes of an arm's experts and cache."""
    text, (experts, hidden, inner) = config.get_text_config(), expert_shape(config)
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    rank, state = getattr(text, "kv_lora_rank", None), 0
    values = rank + text.qk_rope_head_dim if rank else 2 * text.num_key_value_heads * text.head_dim
    token = values * ARMS[name][1]
    if "linear_attention" in kinds:
        heads, size = text.linear_num_value_heads, text.linear_value_head_dim
        state = 2 * delta_page_size(heads, size, 2 * heads * size, 4) if name in OURS else 4 * heads * size**2

    def sequence(context):  # beside states, a block of keys is as large as a state
        pages = {"full_attention": (context + ROOM) * token + state, "sliding_attention": 1024 * token}
        return sum(pages.get(kind, state) for kind in kinds)

    weights = (1 if options.share_experts else len(kinds)) * experts * 3 * hidden * inner * ARMS[name][0]
    return weights + max(batch * sequence(context) for batch, context in cache_cases(name, options))


def graph_sizes(name, options):
    """vLLM's own sizes as far as the rollout's batch, and those of the cases. Only ours go beyond 512 tokens."""
    figures = figures_of(name, options)
    batches = (case[0] for kind, case in figures if "decode" in kind)
    prefills = (case[0] * case[1] for kind, case in figures if "prefill" in kind)
    largest = 2048 if name in OURS else 512
    falling = (1, 2, 4, *range(8, SEQUENCES, 8)) if has_rollout(name, options) else ()
    return sorted({*falling, SEQUENCES, *batches, *(size for size in prefills if size <= largest)})


def engine_arguments(name, config, options):
    graphs = {"compilation_config": {"cudagraph_capture_sizes": graph_sizes(name, options)}}
    fewest = 256 if options.model == [DEFAULT] else SEQUENCES  # vLLM wants room for each sequence's state
    return {
        "logprobs_mode": "processed_logprobs",  # as verl asks
        "max_model_len": MAX_MODEL_LEN,
        "max_num_seqs": max([fewest, *(batch for batch, _ in [*options.decode, *options.profile])]),
        "kv_cache_memory_bytes": 1 << 30,  # `generation_cache` replaces it
        "gpu_memory_utilization": 0.01,  # with a given cache size, it only checks that this much is free
        "enforce_eager": not torch.cuda.is_available(),
        **({} if options.all_graphs else graphs),
        **arm_arguments(name, config),
    }


def waves(arms, options, memory):
    """Groups the arms so that each group fits the GPU, beside those that have compiled and wait."""
    groups, left = [], list(arms)

    def size(group):
        waiting = [arm for arm in left if arm not in group and (options.share_experts or arm.name not in OURS)]
        return sum(arm.memory + OVERHEAD for arm in group) + OVERHEAD * len(waiting)

    while left:
        group = left[:1]
        for arm in left[1:]:
            group += [arm] if size([*group, arm]) < memory else []
        groups.append(group)
        left = [arm for arm in left if arm not in group]
    return groups


class Arm:
    def __init__(self, model, name, config, options):
        spawn = multiprocessing.get_context("spawn")
        self.name, self.figures, (self._pipe, theirs) = name, figures_of(name, options), spawn.Pipe()
        self.model, self.memory = model, memory_guess(name, config, options)
        self.label = name if len(options.model) == 1 else f"{model} {name}"
        settings = engine_arguments(name, config, options)
        arguments = self.label, config, settings, options, self.figures, cache_cases(name, options), theirs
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
        say(f"{arm.label}: {'is ready to load' if arm.receive(deadline - time.monotonic()) else 'failed to compile'}")
    for arm in wave:
        if not (facts := arm.receive(deadline - time.monotonic())):
            say(f"{arm.label}: failed to start")
            continue
        results[arm.model][arm.name] = {**facts, **{kind: {} for kind in KINDS}}
        say(f"{arm.label}: " + ", ".join(f"{key} {round(value, 2)}" for key, value in facts.items()))
        if not facts["drift"] < 0.3:
            say(f"{arm.label}: its hidden states have drifted, so it may reach fewer experts")
    return [arm for arm in wave if arm.name in results[arm.model]]


def time_arm(arm, results, deadline):
    """Returns whether every figure was taken."""
    own, complete = results[arm.model][arm.name], True
    for kind, case in arm.figures:
        label = case if kind == "rollout s" else "{} x {}".format(*case)
        if case == "whole" and time.monotonic() + own[kind].get("sampled", ROLLOUT_GUESS) > deadline:
            figure = "left out, as it would not end within --seconds"
        else:
            arm.send((kind, case))
            figure = arm.receive(ROLLOUT_LIMIT if case == "whole" else FIGURE_LIMIT)
        if isinstance(figure, float):
            own.setdefault(kind, {})[label] = figure
            save("generation" if arm.model == DEFAULT else f"generation_{arm.model}", results[arm.model])
            say(f"{arm.label}: {label}, {kind} {figure:.2f}")
        else:
            complete = False
            say(f"{arm.label}: {label}, {kind}: {figure or 'the engine has ended'}")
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
    if context + ROOM > MAX_MODEL_LEN:
        raise argparse.ArgumentTypeError(f"the longest context is {MAX_MODEL_LEN - ROOM}")
    return batch, context


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    cases, arms = {"nargs": "*", "type": case, "metavar": "BATCHxCONTEXT"}, {"nargs": "*", "metavar": "ARM"}
    arms["choices"], whole = ARMS, [name for name in ARMS if name != "nvfp4-cache"]
    add = parser.add_argument
    add("--model", nargs="+", choices=LAYERS, default=[DEFAULT], help=f"others change the defaults to {OTHER_MODELS}")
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
    add("--gpu-memory", type=float, help="GiB that all arms together may take, by default the whole GPU")
    add("--profile", **cases, default=[], help="prints the kernels of these decode steps")
    add("--profile-prefill", nargs="*", type=int, default=[], metavar="CONTEXT")
    add("--profile-arms", **arms, default=list(ARMS))
    add("--all-graphs", action="store_true", help="also captures the sizes that no case uses")
    add("--seconds", type=float, default=float("inf"), help="leaves out whole rollouts that would end the run later")
    add("--start-limit", type=float, default=240, help="seconds after which an arm that has not started is left out")
    add("--layers", nargs="+", type=int, help="one number for each model, in place of its published one")
    add("--share-experts", action="store_true", help="all layers read the same experts, so that more arms fit at once")
    add("--toy", action="store_true", help="tiny widths, to rehearse on a CPU")
    if parser.parse_args().model != [DEFAULT]:
        parser.set_defaults(**OTHER_MODELS)
    options = parser.parse_args()
    options.layers = options.layers or [LAYERS[model] for model in options.model]
    if len(options.layers) != len(options.model):
        parser.error("--layers needs one number for each model")
    options.rollout = Rollout(*options.lengths)
    if options.short:
        options.long_decode_arms = options.long_prefill_arms = options.rollout_arms = []
    return options


def main():
    options, complete = parse_arguments(), []
    configs = {model: make_config(model, layers, options.toy) for model, layers in zip(options.model, options.layers)}
    results = {model: {} for model in configs}
    if not torch.cuda.is_available():
        os.environ.update(VLLM_ON_CPU)
    arms = [Arm(model, name, config, options) for model, config in configs.items() for name in options.arms]
    try:
        memory = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
        groups = waves(arms, options, options.gpu_memory * 2**30 if options.gpu_memory else memory)
        say(f"the waves are {[[arm.label for arm in group] for group in groups]}")
        for number, group in enumerate(groups, 1):
            with gpu_lock.shared():
                started = start_wave(group, arms if number == 1 else [], options, results)
            with gpu_lock.exclusive():
                deadline = BEGAN + options.seconds - WAVE_GUESS * (len(groups) - number)
                complete += [arm for arm in started if time_arm(arm, results, deadline)]
    finally:
        for arm in arms:
            arm.stop()
        for model, own in results.items():
            print(f"\n{model}")
            for kind in (kind for kind in KINDS if any(result[kind] for result in own.values())):
                print_table(own, kind)
    missing = [arm.label for arm in arms if arm not in complete]
    sys.exit(f"these arms lack figures: {', '.join(missing)}" if missing else 0)


if __name__ == "__main__":
    main()
