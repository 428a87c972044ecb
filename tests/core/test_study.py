"""The parts of the learning study that need no engine."""

import pytest
import torch
from helpers import ROOT
from tiny import tiny_model

from nvfp4_plugins.models.loading import default_device


@pytest.fixture(autouse=True)
def study(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "study")


def test_solutions_are_right_and_held_out_problems_are_never_trained_on():
    from task import Task

    generator = torch.Generator().manual_seed(0)
    trained, held_out = (Task(31, 2).problems(500, generator, held_out=flag) for flag in (False, True))
    assert len(trained[0]) == len(held_out[0]) == 500
    assert not set(map(tuple, trained[0].tolist())) & set(map(tuple, held_out[0].tolist()))
    for prompt, solution in zip(*(ids.tolist() for ids in trained)):
        value, steps = 10 * prompt[0] + prompt[1], []
        for kind, operand in zip(prompt[2:-1:2], prompt[3::2]):
            value = {10: value + operand, 11: value - operand, 12: value * operand}[kind] % 31
            steps += divmod(value, 10)
        assert solution == steps


def test_the_learner_of_the_fast_arm_rounds_its_keys_and_values(tmp_path):
    """The study's gap of 0 then shows that the sampler does so too."""
    from arms import ARMS
    from policy import Policy

    torch.manual_seed(0)
    tiny_model().save_pretrained(tmp_path)
    arm, ids = ARMS["fast"], torch.arange(12)[None].to(default_device())
    specs = arm.learner, arm.learner.replace(kv_cache="bf16")
    assert arm.sampler == arm.learner and not torch.equal(*(Policy(tmp_path, x, 8).logprobs(ids) for x in specs))


def test_intervals_and_spikes():
    from report import interval, spikes

    assert interval([1, 2, 3, 4, 5]) == pytest.approx((3, 1.963), abs=1e-3)
    assert spikes([1.0] * 30 + [3.1] + [1.0] * 30) == 1
    assert spikes([1.05**step for step in range(100)]) == 0
