"""Simulates verl's three trainer modes step by step, on responses of random lengths.

Every running sequence gains one token per decoding iteration, and the samplers admit sequences in order. So the
iterations at which a sequence starts and ends are known as soon as it is submitted, and only their times are left.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np

from .costs import Costs
from .job import Job, Workload
from .memory import Placement
from .samplers import MAX_SEQUENCES

_GRID = 512
_PLUGINS_POLL = 0.1
"""The interval in seconds at which the synchronous trainer polls for finished rollouts under the plugin."""


class Outcome(NamedTuple):
    """Means over the steps after the warm-up. Times are seconds per step."""

    step: float
    sampling: float
    learning: float
    syncing: float
    tokens: float
    """Response tokens per step."""
    slots_used: float
    """The share of the samplers' sequence slots that are filled while they generate."""
    staleness: np.ndarray
    """The share of the trained tokens whose weights are 0, 1, 2... steps old."""
    lag: np.ndarray
    """The same distribution counted in optimizer steps, up to the forward pass that trains on the token."""

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.step


def draw_lengths(work: Workload, steps: int) -> np.ndarray:
    """Response lengths of shape [steps x prompts, samples]. A prompt's samples share half of their variance.

    With fewer steps, the result is a prefix of that with more.
    """
    noise = np.random.default_rng(work.seed).standard_normal((steps * work.batch, 1 + work.samples))
    lengths = work.median * np.exp(work.spread * (noise[:, :1] + noise[:, 1:]) / math.sqrt(2))
    return lengths.round().clip(1, work.horizon)


class _Samplers:
    """All samplers as one evenly loaded pool."""

    def __init__(self, job: Job, placement: Placement, lengths: np.ndarray) -> None:
        self._costs, self._work, self._sampler = Costs(job), job.work, placement.sampler
        self._count, self.lengths = job.sampler_gpus // placement.sampler.gpus, lengths
        self._groups = self._count * placement.sampler.data
        first = lengths[: job.work.batch]
        # A long response stays longer, so the running ones are longer than the average.
        self._context = job.work.prompt + (first**2).sum() / (2 * first.sum())
        room = placement.cache_tokens // (self._context + placement.sequence_tokens)
        self.slots = self._groups * int(min(MAX_SEQUENCES, room))
        self._free = [0.0] * min(self.slots, lengths.size)
        self.starts, self.ends = np.empty((2, 0, job.work.samples))
        self.iteration, self.seconds = 0.0, 0.0

    def submit(self, prompts: int) -> None:
        lengths, now, free, starts = self.lengths[len(self.starts) :][:prompts], self.iteration, self._free, []
        for length in lengths.ravel().tolist():
            starts.append(start := free[0] if free[0] > now else now)
            heapq.heapreplace(free, start + length)
        self.starts = np.concatenate([self.starts, np.reshape(starts, lengths.shape)])
        self.ends = self.starts + self.lengths[: len(self.starts)]
        self._schedule()

    def _schedule(self) -> None:
        """Works out when each coming iteration ends, which holds until more prompts are submitted."""
        live, now, work, costs = self.ends > self.iteration, self.iteration, self._work, self._costs
        starts, ends = self.starts[live] - now, self.ends[live] - now
        width = ends.max() / _GRID
        first, last = (np.rint(x.clip(0) / width).astype(int) for x in (starts, ends))

        def over_running(values: np.ndarray | None) -> np.ndarray:
            return (np.bincount(first, values, _GRID + 1) - np.bincount(last, values, _GRID + 1)).cumsum()[:-1]

        running = over_running(None).clip(1)
        context = work.prompt + ((np.arange(_GRID) + 0.5) * width - over_running(starts) / running).clip(
            0, work.horizon
        )
        batch = np.ceil(running / self._count)
        seconds = width * costs.decode(batch, batch * context, self._sampler)
        # A prompt's samples share its prefill if they share a cache.
        admit = costs.request + costs.prefill(work.prompt, self._sampler) * min(1, self._groups / work.samples)
        seconds += np.bincount(first[starts >= 0].clip(0, _GRID - 1), None, _GRID) * admit / self._count
        if self._sampler.data > 1:  # a queued sequence starts when another one ends, and so mostly in a step of its own
            queued = np.bincount(first[starts > 0].clip(0, _GRID - 1), None, _GRID) / self._count
            seconds -= width * np.expm1(-queued / width) * costs.interruption(work.prompt, self._sampler)
        if resumed := np.count_nonzero(starts < 0):  # the sync has emptied the cache
            again = costs.request + costs.prefill(work.prompt - starts[starts < 0].mean(), self._sampler)
            seconds[0] += again * resumed / self._count
        self._iterations = np.linspace(now, self.ends.max(), _GRID + 1)
        self._times = self.seconds + np.concatenate([[0], seconds.cumsum()])

    def run_until(self, iteration: float) -> float:
        """Advances to that decode iteration, and returns the seconds that it takes."""
        if iteration <= self.iteration:
            return 0.0
        before = self.seconds
        self.iteration, self.seconds = iteration, float(np.interp(iteration, self._iterations, self._times))
        return self.seconds - before

    def run_for(self, seconds: float) -> None:
        """Advances by that time. The samplers idle once no sequence is left."""
        self.seconds = min(self.seconds + seconds, self._times[-1])
        self.iteration = max(self.iteration, float(np.interp(self.seconds, self._times, self._iterations)))

    def sampled(self) -> float:
        return (self.iteration - self.starts).clip(0, self.ends - self.starts).sum()


def rollout_seconds(job: Job, placement: Placement, batches: int) -> float:
    """The time to sample that many batches at once, with no learner."""
    samplers = _Samplers(job, placement, draw_lengths(job.work, batches))
    samplers.submit(batches * job.work.batch)
    return samplers.run_until(samplers.ends.max())


def simulate(job: Job, placement: Placement) -> Outcome:
    """Simulates the job's warm-up, and then enough steps to average over."""
    work, setting, costs = job.work, job.setting, Costs(job)
    # Batches that start together also end together, so the steps repeat with this period.
    period = setting.ahead + 1
    warm_up, measured = (setting.off_policy + period, period * math.ceil(10 / period)) if setting.off_policy else (0, 4)
    samplers = _Samplers(job, placement, draw_lengths(work, warm_up + measured + setting.ahead))
    prompts = np.arange(len(samplers.lengths))
    submitted, waiting = (prompts // work.batch - setting.ahead).clip(0), np.ones(len(prompts), dtype=bool)
    mini_batch, separate = work.batch // setting.updates, bool(setting.sampler_gpus)
    poll = min(job.cpu.poll, _PLUGINS_POLL) if setting.spec and not setting.off_policy else job.cpu.poll
    versions: list[float] = []  # the iteration at which each step's weights reached the samplers

    def take(count: int, step: int) -> tuple[np.ndarray, float]:
        """Follows verl's `wait` strategy: takes the oldest finished prompts, after waiting for overdue ones."""
        candidates = np.flatnonzero(waiting[: len(samplers.ends)])
        ends = samplers.ends[candidates].max(1)
        overdue = ends[step - submitted[candidates] >= setting.off_policy]
        seconds = samplers.run_until(max(np.partition(ends, count - 1)[count - 1], overdue.max(initial=0)))
        if seconds:  # the samplers keep running until the trainer's next poll
            samplers.run_for(poll / 2)
            seconds += poll / 2
        taken = candidates[ends <= samplers.iteration][:count]
        waiting[taken] = False
        return taken, seconds

    for step in range(warm_up + measured):
        if step in (0, warm_up):
            waited, learning, lag = 0.0, 0.0, np.zeros((setting.off_policy + 1, setting.updates))
            before = samplers.seconds, samplers.iteration, samplers.sampled()
        versions.append(samplers.iteration)
        samplers.submit(work.batch * (1 if step else period))
        for update in range(setting.updates):
            if separate or not update:
                taken, seconds = take(mini_batch if separate else work.batch, step)
                waited += seconds
            own = taken if separate else taken[update :: setting.updates]
            lengths = work.prompt + samplers.lengths[own].ravel()
            learning += (seconds := costs.update(lengths, placement.pass_tokens, placement.offload))
            if separate:
                samplers.run_for(seconds)
            edges = np.array([np.inf, *versions[::-1]][: setting.off_policy + 2])[:, None, None]
            by_age = -np.diff(edges.clip(samplers.starts[own], samplers.ends[own]).sum((1, 2)))
            lag[: len(by_age), update] += by_age

    sampling, iterations, sampled = np.subtract((samplers.seconds, samplers.iteration, samplers.sampled()), before)
    syncing = costs.sync(placement.sampler)
    return Outcome(
        step=(waited + learning) / measured + syncing,
        sampling=sampling / measured,
        learning=learning / measured,
        syncing=syncing,
        tokens=lag.sum() / measured,
        slots_used=sampled / (iterations * samplers.slots),
        staleness=lag.sum(1) / lag.sum(),
        lag=lag.ravel() / lag.sum(),
    )
