"""The recipe's final arguments, through OpenRLHF's own parser and checks."""

import sys

import pytest
import ray
from openrlhf.trainer.ray import vllm_engine
from openrlhf.utils import config

from nvfp4_plugins.learners.openrlhf import entry
from recipes import command_of, with_and_without_upstream


class Reached(Exception):
    pass


@with_and_without_upstream
@pytest.mark.parametrize("mine", [[], ["--vllm.enforce_eager"]], ids=["graphs", "eager if asked"])
def test_the_recipe_is_strict_with_one_sampler_on_each_gpu(tmp_path, monkeypatch, upstream, mine):
    def stop():
        raise Reached(sys._getframe(1).f_locals["args"])

    arguments = command_of(["./openrlhf.sh", "--train.seed", "7", *mine], tmp_path, upstream)
    assert arguments[:2] == ["run", "openrlhf"]
    for owner, name in ((config, "hierarchize"), (vllm_engine, "RolloutRayActor")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # the launch replaces them
    monkeypatch.setattr(sys, "argv", ["x"])
    with monkeypatch.context() as paused, pytest.raises(Reached) as reached:
        paused.setattr(ray, "is_initialized", stop)  # the first call of `train`
        entry.run(arguments[2:])

    (args,) = reached.value.args
    settings = args.plugins.plugins.settings["nvfp4"]
    assert settings["spec"]["alignment"] == "strict" and settings["exact"]
    assert (args.algo.advantage.is_correction_level, args.rollout.max_new_tokens, args.train.seed) == ("token", 8192, 7)
    assert (args.vllm.tensor_parallel_size, args.vllm.enforce_eager) == (1, bool(mine))
    assert args.vllm.num_engines == args.actor.num_nodes * args.actor.num_gpus_per_node
