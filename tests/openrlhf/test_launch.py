"""What the flag does to OpenRLHF's real arguments, and what it refuses, before Ray starts."""

import os
import pickle
import random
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
from tiny import tiny_config, tiny_model

from nvfp4_plugins import ExecutionSpec, convert, record
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.learners.openrlhf import checkpoints, entry, patch_points
from nvfp4_plugins.learners.openrlhf.launch import _updates_per_rollout
from nvfp4_plugins.patch_points import missing_patch_points
from nvfp4_plugins.plugins.hookspecs import Correction, hookimpl
from nvfp4_plugins.plugins.nvfp4 import Nvfp4
from nvfp4_plugins.plugins.resume import RESUME_IN_BF16
from nvfp4_plugins.plugins.scoring import StrictScorer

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


def test_the_release_has_every_patch_point():
    assert missing_patch_points(patch_points.every()) == []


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


def test_gspo_does_not_get_a_correction_that_would_clip_the_gap(launch, capsys):
    def gradient(more):
        args = launch(f"--actor.policy_loss_type gspo --nvfp4 alignment=experts {more}")
        names = ("is_correction_level", "is_correction_mode", "is_correction_threshold")
        loss = PolicyLoss(3e-4, 4e-4, policy_loss_type="gspo", **dict(zip(names, correction(args))))
        learner, ones = torch.full((1, 4), -1.0, requires_grad=True), torch.ones(1, 4)
        loss(learner, learner.detach(), ones, ones, rollout_log_probs=learner.detach() - 0.01)[0].backward()
        return -learner.grad.sum().item()

    assert gradient("") == 1 and "no correction, as GSPO" in capsys.readouterr().out
    assert gradient(f"{CORRECTION}_level token") == 0


def test_a_correction_that_the_loss_lacks_is_refused_at_start_up(launch, monkeypatch):
    monkeypatch.setattr(Nvfp4, "correction", hookimpl(lambda self: Correction("sequence", 2.0)))
    with pytest.raises(SettingError, match="cannot truncate a sequence's importance weight"):
        launch()
    assert correction(launch(f"{CORRECTION}_level seq"))[0] == "seq"


def test_a_scorer_does_not_lose_a_batchs_images():
    from openrlhf.models import Actor

    from nvfp4_plugins.learners.openrlhf.learner import _scored_forward

    actor, ids = Actor(convert(tiny_model())), torch.randint(331, (2, 6))
    actor.plugin_scorer, ones = StrictScorer(None), torch.ones_like(ids)
    usual = {"ring_attn_group": None, "packed_seq_lens": None, "return_entropy": True}
    assert (_scored_forward(actor, ids, ones[:, 1:], ones, **usual) < 0).all()
    with pytest.raises(SettingError, match="runs text only, and the batch has pixel_values"):
        _scored_forward(actor, ids, ones[:, 1:], ones, **usual, pixel_values=torch.ones(4, 8))


@pytest.mark.parametrize(
    ("flags", "folder"),
    [("", "_actor/global_step3"), ("--ckpt.save_hf", "_actor/global_step3"), ("--ckpt.disable_ds", None),
     ("--ckpt.disable_ds --ckpt.save_hf", "global_step3_hf")],
)  # fmt: skip
def test_a_gap_names_only_a_checkpoint_that_openrlhf_writes(launch, tmp_path, flags, folder):
    assert checkpoints.saved_folder(launch(flags).ckpt, "global_step3") == (folder and tmp_path / "saved" / folder)


@pytest.mark.parametrize("setting", ["--rollout.temperature=0.001", "--train.async_enable"])
def test_a_gap_that_a_setting_explains_is_no_fault(launch, capsys, setting):
    assert settings(launch())["exact"] and not settings(launch(setting))["exact"]
    assert setting in capsys.readouterr().out


def test_what_an_agent_changes_in_its_sampling_settings_is_named():
    from vllm import SamplingParams

    from nvfp4_plugins.learners.openrlhf import engine

    engine._note_asked(settings := SamplingParams(temperature=0.7, top_p=0.9, top_k=-1))
    settings.max_tokens = 5
    assert engine._changed_by_agent(settings) == []
    settings.repetition_penalty, settings.top_k = 1.1, 5
    assert engine._changed_by_agent(settings) == ["repetition_penalty=1.1", "top_k=5"]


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


def test_a_mistyped_model_folder_is_not_taken_for_a_hub_name(launch):
    with pytest.raises(SettingError, match="there is no such folder: check the path"):
        launch("--actor.model_name_or_path /no/such/model")


def test_an_agent_is_a_custom_loop(launch, capsys):
    assert settings(launch("--train.agent_func_path agent.py"))["custom_loop"]
    assert "--train.agent_func_path=agent.py" in capsys.readouterr().out


def test_ranks_that_do_not_divide_with_the_heads_are_refused(launch):
    with pytest.raises(SettingError, match="3 ranks cannot share 4 attention heads"):
        launch("--vllm.tensor_parallel_size 3")


def test_updates_are_counted_as_gradient_accumulation_takes_them():
    chance = random.Random(0)
    for _ in range(200):
        prompts, group, batch, epochs = (chance.randint(1, limit) for limit in (8, 4, 12, 3))
        names = ("rollout.batch_size", "rollout.n_samples_per_prompt", "train.batch_size", "train.max_epochs")
        given = dict(zip(names, (prompts, group, batch, epochs)))
        given |= {"rollout.vllm_generate_batch_size": None, "train.dynamic_batch_enable": False}
        given |= {"train.num_episodes": 1}
        # DeepSpeed steps after every `batch` samples, counted from the start of the run.
        each = prompts * group * epochs
        steps = [{sample // batch for sample in range(each * n, each * (n + 1))} for n in range(batch)]
        assert _updates_per_rollout(given) == max(map(len, steps)), given
        # An episode ends with the prompts that are left, and the next one starts wherever that leaves DeepSpeed.
        for left in range(1, prompts):
            start = left * group * epochs
            steps.append({sample // batch for sample in range(start, start + each)})
        assert _updates_per_rollout(given | {"train.num_episodes": 2}) >= max(map(len, steps)), given


def test_one_update_per_rollout_needs_the_smooth_ratio_after_an_episodes_short_rollout(launch):
    sizes = "--rollout.batch_size 4 --rollout.n_samples_per_prompt 2 --train.batch_size 8"
    cases = {
        "": "own",
        "--train.num_episodes 2": "smooth",
        "--train.num_episodes 2 --train.dynamic_batch_enable": "own",
    }
    assert {more: settings(launch(f"{sizes} {more}"))["ratio"] for more in cases} == cases


def save_checkpoint(folder, **entries):
    tiny_config(**entries).save_pretrained(folder / "_actor/global_step3")
    (folder / "_actor/latest").write_text("global_step3")


def test_a_launch_without_the_flag_stops_only_where_it_would_resume_in_bf16(tmp_path, monkeypatch, capsys):
    def plain(*arguments, started=("-m", checkpoints.MAIN)):
        arguments = ["--actor.model_name_or_path", str(tmp_path), f"--ckpt.path={tmp_path}", *arguments]
        monkeypatch.setattr(sys, "argv", ["openrlhf/cli/train_ppo_ray.py", *arguments])
        monkeypatch.setattr(sys, "orig_argv", ["python", *started, *arguments])
        checkpoints.check_without_flag()
        return "".join(capsys.readouterr())

    save_checkpoint(tmp_path)
    assert plain("--ckpt.load_enable") == plain("--ckpt.path") == ""
    save_checkpoint(tmp_path, nvfp4=record.make_record(ExecutionSpec()))
    assert plain() == plain("--ckpt.load_enable", "--plugin", "nvfp4") == ""
    assert plain("--ckpt.load_enable", started=("nvfp4", "run", "openrlhf")) == ""
    with pytest.raises(SystemExit):
        plain("--ckpt.load")
    monkeypatch.setenv(RESUME_IN_BF16, "1")
    assert "Resuming it in BF16" in plain("--ckpt.load_enable")


def test_the_default_checkpoint_folder_is_openrlhfs(run, tmp_path):
    tiny_config().save_pretrained(tmp_path)
    args = run(f"--actor.model_name_or_path {tmp_path} --vllm.num_engines 1 --reward.remote_url r.py".split())
    assert checkpoints.read_arguments([])["ckpt.path"] == args.ckpt.path


def test_the_unpatched_program_does_not_resume_in_bf16(tmp_path):
    save_checkpoint(tmp_path, nvfp4=record.make_record(ExecutionSpec.preset("miles")))
    # If the check does not run, OpenRLHF rejects the last argument before it starts Ray.
    command = [sys.executable, "-m", checkpoints.MAIN, "--ckpt.path", tmp_path, "--ckpt.load_enable", "--no-such-flag"]
    done = subprocess.run(command, env=environment(os.environ), capture_output=True, text=True)
    line = done.stderr.splitlines()[-1]
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert line.startswith("nvfp4: error:") and "(preset miles)" in line and f"{RESUME_IN_BF16}=1" in line


def test_the_patched_program_ends_with_one_line(tmp_path):
    tiny_config().save_pretrained(tmp_path / "model")
    command = [sys.executable, *PATCHED, "--actor.model_name_or_path", tmp_path / "model", "--nvfp4", "presets=miles"]
    done = subprocess.run(command, env=environment(patched("openrlhf", tmp_path)), capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.splitlines()[-1].startswith(
        "nvfp4: error: unknown --nvfp4 key 'presets'"
    )
