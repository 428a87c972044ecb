"""What the flag does to OpenRLHF's real arguments, and what it refuses, before Ray starts."""

import pickle
import subprocess
import sys

import pytest
import ray
import torch
from openrlhf.models import PolicyLoss
from openrlhf.trainer.ray import vllm_engine
from openrlhf.utils import config
from openrlhf_runs import PATCHED, environment
from overlays import patched
from tiny import tiny_config

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.learners.openrlhf import entry, seams
from nvfp4_plugins.seams import missing_seams
from recipes import command_of, with_and_without_upstream

CORRECTION = "--algo.advantage.is_correction"


class Reached(Exception):
    pass


@pytest.fixture
def run(monkeypatch):
    """Returns the arguments as the program hands them to its trainer."""
    hierarchize, engine = config.hierarchize, vllm_engine.RolloutRayActor

    def stop():
        """In the place of the first call of `train`."""
        raise Reached(sys._getframe(1).f_locals["args"])

    def start(arguments):
        for owner, name, value in (
            (config, "hierarchize", hierarchize),
            (vllm_engine, "RolloutRayActor", engine),
            (sys, "argv", ["x"]),
        ):
            monkeypatch.setattr(owner, name, value)
        with monkeypatch.context() as paused, pytest.raises(Reached) as reached:
            paused.setattr(ray, "is_initialized", stop)
            entry.run(arguments)
        return reached.value.args[0]

    return start


@pytest.fixture
def launch(run, tmp_path):
    tiny_config().save_pretrained(tmp_path)
    base = f"--actor.model_name_or_path {tmp_path} --vllm.num_engines 1 --reward.remote_url r.py"
    base += f" --ckpt.path {tmp_path}/saved"
    return lambda more="": run(f"{base} {more}".split())


def settings(args):
    return args.plugins.plugins.settings["nvfp4"]


def correction(args):
    chosen = args.algo.advantage
    return chosen.is_correction_level, chosen.is_correction_mode, chosen.is_correction_threshold


def test_the_release_has_every_seam():
    assert missing_seams(seams.every()) == []


def test_the_flag_clips_tokens_once_and_travels_in_the_arguments(launch, capsys):
    args = launch("--nvfp4 preset=miles")
    assert (
        correction(args) == ("token", "clip", [0, 2])
        and f"set {CORRECTION}_mode=clip (was mask)" in capsys.readouterr().out
    )
    assert ExecutionSpec.from_dict(settings(args)["spec"]) == ExecutionSpec.preset("miles", alignment="strict")
    assert b"nvfp4_plugins.learners.openrlhf.job" in pickle.dumps(args)

    names = ("is_correction_level", "is_correction_mode", "is_correction_threshold")
    loss = PolicyLoss(**dict(zip(names, correction(args))))
    for log_ratio, weight in ((1000.0, 2), (-1000.0, 0), (0.5, 1.6487)):
        learner, ones = torch.full((1, 1), log_ratio, requires_grad=True), torch.ones(1, 1)
        loss(learner, learner.detach(), ones, ones, rollout_log_probs=0 * ones)[0].backward()
        assert -learner.grad.item() == pytest.approx(weight, abs=1e-4)


@pytest.mark.parametrize(
    ("choice", "result"),
    [("level off", ("off", "mask", [0.5, 5])), ("level=token", ("token", "mask", [0.5, 5])),
     ("l seq", ("seq", "mask", [0.5, 5])), ("threshold 4", ("token", "clip", [0, 4]))],
)  # fmt: skip
def test_the_users_correction_wins(launch, choice, result):
    assert correction(launch(f"{CORRECTION}_{choice}")) == result


@pytest.mark.parametrize("setting", ["--rollout.top_p=0.9", "--train.async_enable"])
def test_a_gap_that_a_setting_explains_is_no_fault(launch, capsys, setting):
    assert settings(launch())["exact"] and not settings(launch(setting))["exact"]
    assert setting in capsys.readouterr().out


@pytest.mark.parametrize(
    "setting",
    ["--ds.lora.rank=8", "--ds.param_dtype=fp16", "--ds.load_in_4bit", "--ds.use_liger_kernel", "--ds.deepcompile",
     "--ds.tensor_parallel_size=2", "--vllm.num_engines=0"],
)  # fmt: skip
def test_unsupported_settings_are_named_in_one_line(launch, setting):
    with pytest.raises(SettingError) as refusal:
        launch(setting)
    assert str(refusal.value).startswith(setting) and "\n" not in str(refusal.value)


def test_resuming_under_another_spec_is_refused_unless_asked_for(launch, tmp_path):
    saved = tiny_config(nvfp4=record.make_record(ExecutionSpec.preset("w4a16", alignment="strict")))
    saved.save_pretrained(tmp_path / "saved/_actor/global_step3")
    (tmp_path / "saved/_actor/latest").write_text("global_step3")
    with pytest.raises(SettingError, match="activation_scale=none against row"):
        launch("--ckpt.load_enable")
    for fine in ("", "--ckpt.load_enable --nvfp4 preset=w4a16", "--ckpt.load_enable --nvfp4 allow_spec_change=true"):
        assert settings(launch(fine))


def test_the_patched_program_ends_with_one_line(tmp_path):
    tiny_config().save_pretrained(tmp_path / "model")
    command = [sys.executable, *PATCHED, "--actor.model_name_or_path", tmp_path / "model", "--nvfp4", "presets=miles"]
    done = subprocess.run(command, env=environment(patched("openrlhf", tmp_path)), capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith(
        "nvfp4: error: unknown --nvfp4 key 'presets'"
    )


@with_and_without_upstream
def test_the_recipe_resolves_to_strict(run, tmp_path, upstream):
    arguments = command_of(["./openrlhf.sh", "--train.seed", "7"], tmp_path, upstream)
    assert arguments[:2] == ["run", "openrlhf"]
    args = run(arguments[2:])
    assert settings(args)["spec"]["alignment"] == "strict" and settings(args)["exact"]
    assert (correction(args), args.rollout.max_new_tokens, args.train.seed) == (("token", "clip", [0, 2]), 8192, 7)
    assert (args.ds.zero_stage, args.vllm.tensor_parallel_size) == ((3, 2) if upstream else (2, 1))
