"""Decode and a whole rollout in vLLM with our drafts and without, at Qwen3-30B-A3B's shape.

Times are measured. Acceptance is replayed from Granite's text, so run granite_samples.py and draft_acceptance.py first.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback

import generation_arm
import generation_cache
import gpu_lock
import torch
from architectures import DEFAULT, make_config
from draft_acceptance import TRACE_DEPTH
from generation import MAX_MODEL_LEN, OURS, arm_arguments, case
from results import FOLDER, save
from rollout import SEQUENCES, Rollout

from nvfp4_plugins.standins.environment import VLLM_ON_CPU

ARMS = "plain", "drafts", "synchronous"
"""The last has drafts without asynchronous scheduling, as a model with delta nets or windows must."""


class Engine(generation_arm.Engine):
    def decode_figures(self, batch, context, steps, repeats):
        """Each repeat takes new requests, and so another part of the trace."""
        seconds = tokens = 0
        for _ in range(repeats):
            running = self._start_decoding(batch, context)
            before, start = sum(request.num_output_tokens for request in running), time.perf_counter()
            for _ in range(steps):
                self._engine.step()
            seconds += time.perf_counter() - start
            tokens += sum(request.num_output_tokens for request in running) - before
            assert not any(request.is_finished() or request.num_preemptions for request in running), "the batch split"
            for request in running:
                request.max_tokens = 1
            self._finish()
        return {"ms a token": 1e3 * seconds * batch / tokens, "tokens a step": tokens / (batch * steps * repeats)}


def engine_arguments(arm, config, options):
    drafts = {"method": "custom_class", "model": "draft_replay.ReplayDrafter", "num_speculative_tokens": options.depth}
    return {
        "logprobs_mode": "processed_logprobs",
        "max_model_len": MAX_MODEL_LEN,
        "max_num_seqs": 256,
        "kv_cache_memory_bytes": 1 << 30,  # `generation_cache` replaces it
        "gpu_memory_utilization": 0.01,
        "enforce_eager": not torch.cuda.is_available(),
        **arm_arguments(options.spec, config),
        "speculative_config": None if arm == "plain" else drafts,
        "async_scheduling": False if arm == "synchronous" else None,
    }


def measure(arm, options):
    config, rollout = make_config(DEFAULT, options.layers, options.toy), Rollout(*options.lengths)
    generation_cache.fit_to([(1, MAX_MODEL_LEN), (SEQUENCES, 64), *options.decode, *rollout.peaks()])
    # No request may use up its room, even if all its drafts are right.
    steps = min(options.steps, (generation_cache.ROOM - 2) // (1 + options.depth) - generation_arm.SETTLING_STEPS)
    with gpu_lock.shared():
        engine = Engine(config, engine_arguments(arm, config, options))
        engine.rollout_seconds(rollout.prompt, [min(row + 1, rollout.cap) for row in range(SEQUENCES)])
        engine.fill_cache(max(rollout.prompt, 128))  # at least one whole block
    with gpu_lock.exclusive():
        for shape in options.decode:
            engine.decode_figures(*shape, steps, 1)
            yield "{} x {}".format(*shape), engine.decode_figures(*shape, steps, options.repeats)
        seconds, preemptions = engine.rollout_seconds(rollout.prompt, rollout.lengths())
        yield "rollout", {"seconds": seconds, "preemptions": preemptions}


def run(arm, options, parent):
    """vLLM's own shutdown takes seconds, and after an error it may never end."""
    try:
        for figure in measure(arm, options):
            parent.send(figure)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def figures_of(arm, options):
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe(duplex=False)
    process = spawn.Process(target=run, args=(arm, options, theirs))
    process.start()
    theirs.close()
    try:
        while ours.poll(options.limit):
            yield ours.recv()
    except EOFError:
        pass
    finally:
        process.kill()
        process.join()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--arms", nargs="+", choices=ARMS, default=ARMS)
    add("--spec", choices=OURS, default="nvfp4", help="as the arms of generation.py")
    add("--depth", type=int, choices=range(1, TRACE_DEPTH + 1), default=3, help="num_speculative_tokens")
    add("--decode", nargs="*", type=case, default=[(batch, 8192) for batch in (1, 2, 4, 8)], metavar="BATCHxCONTEXT")
    add("--steps", type=int, default=32, help="timed in each repeat")
    add("--repeats", type=int, default=24)
    add("--lengths", nargs=3, type=int, default=(256, 2500, 8192), metavar=("PROMPT", "MEDIAN", "CAP"))
    add("--limit", type=float, default=400, help="seconds after which an arm that gives no figure is stopped")
    add("--layers", type=int, help="in place of the published 48")
    add("--toy", action="store_true", help="tiny widths, to rehearse on a CPU")
    if not (trace := FOLDER / "draft-trace.json").exists():
        parser.error(f"{trace} is missing: run granite_samples.py and draft_acceptance.py, which need no GPU")
    return parser.parse_args()


def main():
    options, results = parse_arguments(), {}
    os.environ.update({"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | ({} if torch.cuda.is_available() else VLLM_ON_CPU))
    print("Times are measured. Acceptance, and so the tokens a step, is replayed.")
    for arm in options.arms:
        own = results[arm] = {}
        for name, figures in figures_of(arm, options):
            own[name], unit = figures, next(iter(figures))
            if plain := results.get("plain", {}).get(name):
                figures["speed against plain"] = plain[unit] / figures[unit]
            print(f"{arm:12} {name:10}", ", ".join(f"{value:.2f} {key}" for key, value in figures.items()), flush=True)
            save("draft-speed", {"times": "measured", "acceptance": "replayed", "arms": results})
    missing = [arm for arm, own in results.items() if "rollout" not in own]
    sys.exit(f"these arms lack figures: {', '.join(missing)}" if missing else 0)


if __name__ == "__main__":
    main()
