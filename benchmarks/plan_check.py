"""`nvfp4 plan` against real verl runs, each started with the flags that it gives. PLAN_SECONDS limits the whole time.

The runs start side by side and take their first step, which compiles. Then they take one timed step each, in rounds.
"""

import dataclasses
import json
import os
import random
import sys
import time
from pathlib import Path

import gpu_lock
import psutil
import torch
from plan_runs import CALIBRATION, HELD_OUT, POLL, calibrate, measured, predict
from qwen3 import make_model
from results import save
from side_by_side import VerlRun, describe_model, scratch_folder

from nvfp4_plugins.planning.flags import verl_flags
from nvfp4_plugins.planning.job import CpuTimes
from nvfp4_plugins.planning.memory import placements

ROLLOUT = "actor_rollout_ref.rollout"
ROUNDS, STEP_LIMIT = 5, 30
START = time.monotonic() - (time.time() - psutil.Process().create_time())
LAST_STEP = float(os.environ.get("PLAN_SECONDS", 900)) - 15


def now():
    return time.monotonic() - START


def say(text):
    print(f"{now():5.0f} s  {text}", flush=True)


def write_prompts(path, length):
    """The chat template triples the digits, and adds one token."""
    draw, reward = random.Random(0), {"style": "rule", "ground_truth": "0"}
    texts = ("".join(draw.choices("0123456789", k=length // 3)) for _ in range(512))
    rows = ({"data_source": "echo", "prompt": [{"role": "user", "content": text}]} for text in texts)
    path.write_text("".join(json.dumps(row | {"reward_model": reward}) + "\n" for row in rows))


class Started(VerlRun):
    def __init__(self, folder, job):
        self.job, self.steps, self.seen = job, [], {}
        work, placement = job.work, placements(job)[0]._replace(sampler_share=0.04)
        describe_model(folder / "model", job.shape.config)
        write_prompts(folder / "prompts.jsonl", work.prompt)
        cache = max(256 << 20, job.shape.cache_bytes(1) * work.sequences * (work.longest + 64))
        self.flags = verl_flags(job, placement)
        own = [
            f"data.max_prompt_length={work.prompt}",
            "actor_rollout_ref.model.external_lib=in_rounds",
            "actor_rollout_ref.actor.optim.lr=1e-6",
            f"{ROLLOUT}.ignore_eos=True",
            f"{ROLLOUT}.max_model_len={work.longest + 16}",
            f"{ROLLOUT}.cudagraph_capture_sizes={sorted({8, work.sequences // 2, work.sequences})}",
            f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=1024",
            f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={cache}",
        ]
        super().__init__(folder, [*own, *self.flags], POLL)
        self.tell("go.1")

    def read(self, name):
        if name not in self.seen and (report := super().read(name)):
            self.seen[name] = report
            shown = {key.split("/")[-1]: value for key, value in self.seen[name].items()}
            say(f"{self.name}: {name} {shown}"[:400])
        return self.seen.get(name)

    def take_step(self):
        number, deadline = len(self.steps) + 2, min(now() + STEP_LIMIT, LAST_STEP + 5)
        self.tell(f"go.{number}")
        while not self.read(f"step.{number}") and self.running() and now() < deadline:
            time.sleep(0.05)
        if step := self.read(f"step.{number}"):
            self.steps.append(step)
        else:
            self.stop()

    def record(self):
        placement = placements(self.job)[0]
        return {
            "held out": self.name in HELD_OUT,
            "flags": self.flags,
            "first step": self.read("step.1"),
            "steps": self.steps,
            "weight bytes": {"predicted": placement.weight_bytes, **(self.read("weights") or {})},
            "predicted learner bytes": placement.learner_bytes,
            "predicted without calibration": predict(self.job, CpuTimes(poll=POLL)),
            "log": None if self.steps else self.log()[-20000:],
        }


def warm_up(runs):
    """When time gets short, it stops waiting for the runs that the check can do without."""
    while late := [run for run in runs if not (run.read("weights") and run.read("step.1")) and run.running()]:
        ready = {run.name for run in runs if run.read("step.1")}
        enough = ready >= set(CALIBRATION) and len(ready & set(HELD_OUT)) >= 3
        if now() > LAST_STEP - (60 if enough else 25):
            break
        time.sleep(0.2)
    for run in runs:
        if run in late or not run.running():
            say(f"{run.name} has failed or is too slow")
            run.stop()


def report(runs):
    results = {"runs": {run.name: run.record() for run in runs}}
    save("plan_check", results)
    timed = {run.name: (run.job, measured(run.steps)) for run in runs if run.steps}
    cpu = calibrate([timed[name] for name in CALIBRATION if name in timed])
    results["cpu"] = dataclasses.asdict(cpu)
    say(cpu)
    for name, (job, times) in timed.items():
        record, ours = results["runs"][name], predict(job, cpu)
        record |= {"measured": times, "predicted": ours}
        stages = (f"{stage} {ours[stage]:.2f}/{times[stage]:.2f} s" for stage in times)
        role, weights = "held out" if name in HELD_OUT else "calibration", record["weight bytes"]
        memory = f"{weights['predicted'] / weights['loaded'] - 1:+.1%}" if weights.get("loaded") else "unknown"
        print(f"{name:>12} {role:>11}  step {ours['step'] / times['step'] - 1:+.0%}  weights {memory} ", *stages)
    save("plan_check", results)
    return all(run.steps for run in runs)


def main(cluster):
    wanted, runs = CALIBRATION | HELD_OUT, []
    with gpu_lock.exclusive(), scratch_folder() as scratch:
        try:
            runs += (Started(Path(scratch, name), run.job(cluster)) for name, run in wanted.items())
            say("started")
            for run in runs:
                make_model(wanted[run.name].layers, **wanted[run.name].sizes).save_pretrained(run.folder / "model")
                run.tell("written")
            torch.cuda.empty_cache()
            say("the models are written")
            warm_up(runs)
            for run in runs * ROUNDS:
                if run.running() and now() < LAST_STEP:
                    run.take_step()
                    save("plan_check", {"runs": {each.name: each.seen for each in runs}})
        finally:
            for run in runs:
                run.stop()
            complete = report(runs)
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main("1x" + torch.cuda.get_device_name().split()[1].split("-")[0]))
