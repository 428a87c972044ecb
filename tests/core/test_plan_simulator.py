"""Properties of the simulator on seeded random jobs, and a slow one that plays every token."""

import dataclasses
import random

import numpy as np
import pytest
from plans import STRICT, fixed_lengths, make_job, qwen3

from nvfp4_plugins.planning.costs import Costs
from nvfp4_plugins.planning.gpus import GPUS
from nvfp4_plugins.planning.job import CpuTimes
from nvfp4_plugins.planning.memory import placements
from nvfp4_plugins.planning.simulator import draw_lengths, simulate


def random_job(seed):
    draw = random.Random(seed)
    gpus, off_policy, horizon = draw.choice([2, 4, 8, 16]), draw.choice([0, 1, 2, 3, 6]), draw.choice([1, 50, 9000])
    work = {"batch": draw.choice([4, 24, 96]), "samples": draw.choice([1, 8]), "prompt": draw.choice([1, 2000])}
    work |= {"horizon": horizon, "median": draw.randint(1, horizon), "spread": draw.choice([0, 0.5, 2]), "seed": seed}
    setting = {"off_policy": off_policy, "updates": draw.choice([1, 2, 4])}
    setting["sampler_gpus"] = draw.choice([0, gpus // 2]) if off_policy else 0
    job = make_job(qwen3(4), f"{gpus}x{draw.choice(list(GPUS))}", draw.choice([None, STRICT]), work, **setting)
    return job, draw.choice(placements(job))


@pytest.mark.parametrize("seed", range(60))
def test_what_holds_for_every_job(seed):
    job, placement = random_job(seed)
    outcome, setting = simulate(job, placement), job.setting
    assert repr(simulate(job, placement)) == repr(outcome)
    assert outcome.lag.min() >= 0 and outcome.lag.sum() == pytest.approx(1) == outcome.staleness.sum()
    assert job.work.sequences <= round(outcome.tokens, 6) <= job.work.sequences * job.work.horizon
    if not job.work.spread:  # a token that was older than the limit would be missing here
        assert outcome.tokens == pytest.approx(job.work.sequences * job.work.median)
    assert 0 < outcome.slots_used <= 1 + 1e-9
    busy = (max if setting.sampler_gpus else sum)([outcome.sampling, outcome.learning])
    assert 0 < busy + outcome.syncing <= outcome.step * (1 + 1e-9)
    if not setting.off_policy:
        assert outcome.staleness.tolist() == [1]
        assert outcome.step == pytest.approx(busy + outcome.syncing + (0.1 if setting.spec else 2) / 2)
        gpu = job.cluster.gpu._replace(bandwidth=2 * job.cluster.gpu.bandwidth, flops=2 * job.cluster.gpu.flops)
        faster = dataclasses.replace(job, cluster=job.cluster._replace(gpu=gpu))
        assert outcome.step / 2 < simulate(faster, placement).step < outcome.step


def token_by_token(job, placement, slots, steps, measured):
    """One sampler, as a queue and a list of running sequences. Returns the step's time and the tokens' ages."""
    work, setting, costs = job.work, job.setting, Costs(job)
    lengths = draw_lengths(work, steps + setting.ahead).astype(int)
    versions = [[[] for _ in row] for row in lengths]
    queue, running, born, waiting, ages, clock = [], [], {}, [], [], {"samplers": 0.0, "learner": 0.0}

    def iterate(step):
        while queue and len(running) < slots:
            running.append(queue.pop(0))
            clock["samplers"] += costs.request + costs.prefill(work.prompt) / work.samples
        clock["samplers"] += costs.decode(len(running), sum(work.prompt + len(versions[p][s]) for p, s in running))
        for prompt, sample in running:
            versions[prompt][sample].append(step)
        running[:] = [(p, s) for p, s in running if len(versions[p][s]) < lengths[p, s]]

    def finished(prompt):
        return list(map(len, versions[prompt])) == lengths[prompt].tolist()

    for step in range(steps):
        if step == steps - measured:
            start, ages = clock["learner"], []
        for prompt in range(len(born), (step + 1 + setting.ahead) * work.batch):
            born[prompt] = step
            waiting.append(prompt)
            queue += [(prompt, sample) for sample in range(work.samples)]
        clock["samplers"] = clock["learner"]
        clock["samplers"] += sum(costs.request + costs.prefill(work.prompt + len(versions[p][s])) for p, s in running)
        for count in [work.batch // setting.updates] * setting.updates if setting.sampler_gpus else [work.batch]:
            while sum(map(finished, waiting)) < count or any(
                step - born[prompt] >= setting.off_policy and not finished(prompt) for prompt in waiting
            ):
                iterate(step)
                clock["learner"] = clock["samplers"]
            taken = list(filter(finished, waiting))[:count]
            waiting = [prompt for prompt in waiting if prompt not in taken]
            ages += [step - version for prompt in taken for tokens in versions[prompt] for version in tokens]
            for part in np.split(lengths[taken], count * setting.updates // work.batch):
                clock["learner"] += costs.update(work.prompt + part.ravel(), placement.pass_tokens, placement.offload)
            while setting.sampler_gpus and (queue or running) and clock["samplers"] < clock["learner"]:
                iterate(step)
        clock["learner"] += costs.sync(placement.sampler)
    return (clock["learner"] - start) / measured, np.bincount(ages, minlength=setting.off_policy + 1) / len(ages)


@pytest.mark.parametrize("slots", [12, 256])
@pytest.mark.parametrize(
    ("off_policy", "sampler_gpus", "steps", "measured"),
    [(0, 0, 4, 4), (1, 0, 13, 10), (3, 0, 18, 12), (1, 1, 13, 10), (4, 1, 19, 12)],
)
def test_it_agrees_with_playing_every_token(off_policy, sampler_gpus, steps, measured, slots):
    work = {"batch": 4, "samples": 4, "prompt": 20000, "horizon": 250, "median": 50, "seed": off_policy}
    gpus, cpu = f"{1 + 7 * sampler_gpus}xH200", CpuTimes(poll=0, iteration=0.03, token=1e-3)
    job = make_job(qwen3(1), gpus, STRICT, work, cpu, off_policy=off_policy, sampler_gpus=sampler_gpus, updates=2)
    placement = placements(job)[0]._replace(cache_tokens=slots * 20200)
    outcome = simulate(job, placement)
    seconds, staleness = token_by_token(job, placement, slots, steps, measured)
    assert outcome.step == pytest.approx(seconds, rel=0.02)
    assert outcome.staleness == pytest.approx(staleness, abs=0.02)


def test_running_ahead_pays_only_where_some_responses_are_long():
    def gain(work):
        jobs = (make_job(qwen3(), "32xH200", work=work, off_policy=limit) for limit in (4, 0))
        ahead, waiting = (simulate(job, placements(job)[0]) for job in jobs)
        return waiting.sampling / waiting.tokens / (ahead.sampling / ahead.tokens)

    assert gain({"batch": 256, "horizon": 32768, "spread": 1}) > 2
    assert gain(fixed_lengths(1024, 512, 2048)) == pytest.approx(1, abs=0.05)


def test_short_rollouts_that_run_ahead_all_end_between_two_looks_of_the_trainer():
    """Real verl with these flags logged a staleness of 0 and 1 in turn, for every response of a step."""
    work = {"batch": 8, "samples": 4, "prompt": 4, "horizon": 24, "median": 8}
    job = make_job(qwen3(1), work=work, off_policy=2, updates=2)
    assert simulate(job, placements(job)[0]).staleness == pytest.approx([0.5, 0.5, 0], abs=0.03)
