import inspect
import json
import re
import shlex
import sys

import pluggy
import pytest
import torch
from helpers import ROOT, randn
from manual import blocks
from tiny import tiny_config, tiny_model

from nvfp4_plugins import ExecutionSpec, cli, convert
from nvfp4_plugins.errors import GapError, SettingError, SyncError
from nvfp4_plugins.learners.scored import SamplerSetup, Scored, as_rollout, with_evidence
from nvfp4_plugins.models import strict
from nvfp4_plugins.ops.experts import experts
from nvfp4_plugins.plugins import Feature, Launch, Rollout, hookspecs
from nvfp4_plugins.plugins.hookspecs import Step
from nvfp4_plugins.plugins.manager import Plugins, split_command_line
from nvfp4_plugins.truncation import Truncation

OUTSIDER = """
from nvfp4_plugins.plugins import hookimpl

@hookimpl
def options():
    return ["unit"]

@hookimpl
def configure(options):
    return {"unit": options.get("unit", "tokens")}

@hookimpl
def rollout_metrics(rollout, settings):
    return {f"count/{settings['unit']}": int(rollout.mask.sum())}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a plugin the way pip would."""
    modules = []

    def run(source, name="count", target="count_plugin"):
        modules.append(target.partition(":")[0])
        (tmp_path / f"{modules[-1]}.py").write_text(source)
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[nvfp4_plugins]\n{name} = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield run
    for module in modules:
        sys.modules.pop(module, None)


def configured(*arguments, **launch):
    requests, _ = split_command_line(["--plugin", "nvfp4", *arguments])
    plugins = Plugins.requested(requests)
    plugins.configure(Launch(tiny_config(), **launch), requests)
    return Plugins(plugins.settings)  # as a worker rebuilds them


def rollout(gaps, step=1):
    """The last token is masked."""
    gaps = torch.tensor([[*gaps, float("nan")]])
    return Rollout(step, gaps, torch.zeros_like(gaps), torch.arange(gaps.numel())[None] < gaps.numel() - 1, (0.8, 1.28))


def test_flags_repeat_and_an_outsider_runs_beside_ours(install):
    install(OUTSIDER)
    requests, rest = split_command_line(
        ["a=1", "--plugin=count", "--count", "unit=x=y", "--cfg", "job", "--plugin", "nvfp4"]
    )
    assert (requests, rest) == ({"count": {"unit": "x=y"}, "nvfp4": {}}, ["a=1", "--cfg", "job"])
    metrics = configured("--plugin", "count", "--count", "unit=words").merged(
        "rollout_metrics", rollout=rollout([0.0, 0])
    )
    assert metrics["count/words"] == metrics["nvfp4/compared_tokens"] == 2
    with pytest.raises(SettingError, match="no effect without --plugin count"):
        configured("--count", "unit=words")


def test_the_manuals_example_runs_and_its_table_has_every_hook(install):
    tomllib = pytest.importorskip("tomllib")  # Python 3.10 has none
    page = ROOT / "docs" / "plugins.md"
    (source,), (project,), (command,) = (blocks(page, language) for language in ("python", "toml", "bash"))
    install(source, *tomllib.loads(project)["project"]["entry-points"]["nvfp4_plugins"].popitem())
    metrics = configured(*command.partition("--plugin nvfp4")[2].split()).merged(
        "step_metrics", step=Step(100, 4.0, {}, [])
    )
    assert (metrics["wire/bytes_per_second"], metrics["nvfp4/sync_bytes"]) == (25, 100)
    hooks = {name: hook for name, hook in vars(hookspecs).items() if hasattr(hook, "nvfp4_plugins_spec")}
    signatures = {f"{name}({', '.join(inspect.signature(hook).parameters)})" for name, hook in hooks.items()}
    assert set(re.findall(r"^\| `(\w+\(.*?\))`", page.read_text().split("\n## ")[1], re.M)) == signatures


def test_a_misspelt_hook_and_a_missing_plugin_are_errors(install):
    install(OUTSIDER.replace("rollout_metrics", "rollout_metric"))
    with pytest.raises(pluggy.PluginValidationError, match="rollout_metric"):
        configured("--plugin", "count")
    with pytest.raises(SettingError, match="not installed on this node"):
        Plugins({"absent": {}})


def test_a_receiver_needs_its_exporter_and_ours_needs_our_method(install):
    install(OUTSIDER.replace("rollout_metrics(rollout,", "receive_weights(model,"))
    with pytest.raises(SettingError, match="count has receive_weights, so it needs export_weights"):
        configured("--plugin", "count")
    with pytest.raises(SyncError, match="did not load its model with nvfp4_plugins"):
        configured().single("receive_weights", model=tiny_model())


@pytest.mark.parametrize(
    ("option", "scored"),
    [("reference=actor", [True, True]), ("reference=bf16", [True, False]), ("alignment=experts", [False, False])],
)
def test_exactly_the_strict_models_get_a_scorer(option, scored):
    plugins = configured("--nvfp4", option)
    for role, expected in zip(("actor", "reference"), scored):
        plugins.call("prepare_learner", model=(model := tiny_model()), role=role)
        assert bool(plugins.single("scorer", role=role, truncation=None)) == strict.is_installed(model) == expected
    for engine in ("vllm", "sglang"):
        ours = "attention_backend" in plugins.merged("sampler_arguments", engine=engine)
        assert ours == (engine == "sglang" and scored[0])


def test_gap_metrics_are_absolute_and_ignore_masked_tokens():
    plugins = configured("--nvfp4", "alignment=experts")
    metrics = plugins.merged("rollout_metrics", rollout=rollout([0.5, -0.5, 0.125, -0.125] + [0.0] * 196))
    assert metrics == {
        "nvfp4/logprob_gap_mean": 1.25 / 200,
        "nvfp4/logprob_gap_p99": 0.125,
        "nvfp4/logprob_gap_max": 0.5,
        "nvfp4/compared_tokens": 200,
        "nvfp4/compared_share": 1.0,
        "nvfp4/outside_clip_fraction": 0.01,
    }
    assert plugins.merged("rollout_metrics", rollout=rollout([])) == {"nvfp4/compared_tokens": 0}


@pytest.mark.parametrize("gap", [1e-9, float("nan")])
def test_under_strict_any_gap_is_a_fault_unless_the_distribution_was_changed(capsys, gap):
    faulty = rollout([0.0, gap])
    with pytest.raises(GapError, match="first token 1 of sequence 0"):
        configured().merged("rollout_metrics", rollout=faulty)
    assert configured("--nvfp4", "on_gap=warn").merged("rollout_metrics", rollout=faulty)["nvfp4/logprob_gap_max"] != 0
    assert "1 of 2 tokens differ" in capsys.readouterr().out
    configured(features=[Feature("modified_distribution", "top_p=0.9", "")]).merged("rollout_metrics", rollout=faulty)
    assert "tokens differ" not in capsys.readouterr().out


LOOP, TOP_P, STALE = (
    Feature(kind, setting, "remove it")
    for kind, setting in (
        ("custom_loop", "loop=mine"),
        ("modified_distribution", "top_p=0.9"),
        ("stale_rollouts", "async"),
    )
)


@pytest.mark.parametrize("on_gap", [None, "stop", "warn"])
@pytest.mark.parametrize("alignment", ["strict", "experts"])
@pytest.mark.parametrize("features", [[], [LOOP], [TOP_P], [STALE], [LOOP, STALE]], ids=str)
def test_the_promise_and_the_guard_follow_the_launch_and_an_explicit_setting_wins(capsys, features, alignment, on_gap):
    options = [f"--nvfp4=alignment={alignment}", *([f"--nvfp4=on_gap={on_gap}"] if on_gap else [])]
    plugins, exact = configured(*options, features=features), alignment == "strict" and not features
    assert ("exactly 0" in capsys.readouterr().out) == exact
    assert plugins.single("needs_every_token") != (alignment == "strict" and features in ([], [STALE]))
    assert plugins.single("wants_probe") == ((alignment == "strict" or on_gap == "stop") and STALE in features)
    stops = on_gap == "stop" or (on_gap is None and alignment == "strict" and TOP_P not in features)
    assert plugins.single("stops_on_any_gap") == stops
    if not stops:
        assert plugins.merged("rollout_metrics", rollout=rollout([0.5]))["nvfp4/logprob_gap_max"] == 0.5
        return
    with pytest.raises(GapError) as raised:
        plugins.merged("rollout_metrics", rollout=rollout([0.5]))
    cause = str(raised.value).partition("The likely cause is ")[2]
    known = [feature.setting for feature in features if feature == TOP_P] + ["alignment=experts"] * (
        alignment != "strict"
    )
    assert cause.startswith(" or ".join(known) or ("an edited context" if LOOP in features else "sampler state"))


def trajectories(*gaps):
    """Of three tokens, the last of which has the gap. None is one of verl's padding rows."""
    ids, zeros = torch.arange(2, 5), torch.zeros(3)
    return [Scored(ids, ids, zeros + (gap is not None), zeros, torch.tensor([0, 0, gap or 0.0])) for gap in gaps]


def test_a_fault_counts_trajectories_and_names_a_loop_that_only_the_run_has_shown(capsys):
    plugins = configured("--nvfp4", "on_gap=warn")
    plugins.merged("rollout_metrics", rollout=as_rollout(1, trajectories(0), (0.8, 1.2)))
    faulty = as_rollout(2, trajectories(0, 1, None, 2, 0), (0.8, 1.2), 0.25, True)
    assert plugins.merged("rollout_metrics", rollout=faulty)["nvfp4/compared_share"] == 0.25
    fault, jump = capsys.readouterr().out.splitlines()[-2:]
    assert "2 of 12 tokens differ, in 2 of 4 trajectories (a random 25% of the step's)" in fault
    assert "cause is an edited context" in fault and "cause is an edited context" in jump


def test_only_tokens_with_the_learners_weights_are_checked_and_the_others_are_reported_by_age():
    plugins, ages = configured(features=[STALE]), ([0, 0, 1], [2, 1, 1], [-1, 4, 9])
    sequences = [own._replace(ages=torch.tensor(age)) for own, age in zip(trajectories(0.5, 1, 2), ages)]
    metrics = plugins.merged("rollout_metrics", rollout=as_rollout(1, sequences + trajectories(0), (0.8, 1.2)))
    assert (metrics["nvfp4/compared_tokens"], metrics["nvfp4/logprob_gap_max"]) == (5, 0)
    names = "1", "2", "3", "4_or_more", "unknown"
    assert [metrics[f"nvfp4/stale_tokens_age_{name}"] for name in names] == [3, 1, 0, 2, 1]
    assert [metrics.get(f"nvfp4/stale_gap_mean_age_{name}") for name in names] == [0.5, 0, None, 1, 0]
    assert not any(map(Scored.differs, sequences))
    with pytest.raises(GapError, match="1 of 5 tokens with the learner's weights differ, in 1 of 2 trajectories"):
        plugins.merged("rollout_metrics", rollout=as_rollout(1, sequences + trajectories(1e-9), (0.8, 1.2)))


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_fault_ends_in_a_command_that_diagnoses_the_runs_own_spec(tmp_path, ranks):
    sequences, plugins = trajectories(0, 1), configured("--nvfp4=preset=miles", "--nvfp4=bf16_last_layers=0.5")
    with pytest.raises(GapError) as raised:
        plugins.merged("rollout_metrics", rollout=as_rollout(1, sequences, (0.8, 1.2)))
    setup, fault = SamplerSetup("my model's $folder", "vllm", 0.7, ranks, "with `eager`"), raised.value
    message = str(with_evidence(fault, sequences[fault.sequence], lambda: None, tmp_path / "a b", setup))
    command = cli._parser().parse_args(shlex.split(re.search(r"run `nvfp4 (diagnose .*?)`", message)[1]))
    assert (command.model, command.temperature) == (setup.model, 0.7)
    assert json.loads(command.prompts.read_text())["prompt_token_ids"] == [2, 3, 4, 2, 3]
    spec = ExecutionSpec.from_options(dict(option.split("=") for option in command.nvfp4))
    assert spec == ExecutionSpec.preset("miles", bf16_last_layers=0.5, alignment="strict")
    assert (command.engine == ["tensor_parallel_size=4"]) == ("with `eager`" in message) == (
        ranks > 1
    ) and "checkpoint" not in message
    # A folder that cannot be written must not hide the gap.
    assert str(with_evidence(fault, sequences[1], lambda: None, command.prompts, setup)).startswith(str(fault))


@pytest.mark.parametrize("fails", [False, True])
def test_the_gap_and_its_file_survive_a_checkpoint_that_fails(tmp_path, fails):
    def save():
        if fails:
            raise RuntimeError("the disk is full")
        return tmp_path / "step"

    sequences = trajectories(0, 1)
    with pytest.raises(GapError) as raised:
        configured().merged("rollout_metrics", rollout=as_rollout(1, sequences, (0.8, 1.2)))
    message = str(with_evidence(raised.value, sequences[1], save, tmp_path, SamplerSetup("model", "vllm", 1, 1, "")))
    (path,) = tmp_path.rglob("nvfp4_gap.jsonl")
    assert path.parent == (tmp_path if fails else tmp_path / "step")
    assert message.startswith(str(raised.value)) and f"--prompts={path}" in message
    assert ("The checkpoint could not be saved: the disk is full" in message) == fails
    assert ("Saved the checkpoint" in message) != fails


def test_a_jump_is_reported_with_its_step(capsys):
    plugins = configured("--nvfp4", "alignment=experts")
    for step, gap in enumerate([0.05, 0.06, 0.1, 0.04, 3.8, 0.05], 1):
        plugins.merged("rollout_metrics", rollout=rollout([gap], step))
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "jumped" in line)
    assert "step 5" in line and "from 0.055 to 3.8" in line and "prefix cache" in line


@pytest.mark.parametrize("earlier", [[], [0.05]])
@pytest.mark.parametrize("gap", [float("nan"), float("inf")])
def test_a_gap_that_is_not_finite_is_reported_from_the_first_step_on(capsys, earlier, gap):
    plugins = configured("--nvfp4", "alignment=experts")
    for step, mean in enumerate([*earlier, gap, gap, gap, 0.05, 3.8], 1):
        plugins.merged("rollout_metrics", rollout=rollout([mean], step))
    said = capsys.readouterr().out
    assert said.count(f"the mean gap is {gap}") == 3 and "from 0.05 to 3.8" in said


def test_on_gap_stop_gets_a_probe_although_a_setting_could_explain_a_gap():
    assert not configured(features=[STALE, TOP_P]).single("wants_probe")
    assert configured("--nvfp4=on_gap=stop", features=[STALE, TOP_P]).single("wants_probe")


def test_the_reference_policy_follows_the_actor_unless_told_otherwise():
    for options, converted in (((), True), (("--nvfp4", "reference=bf16"), False)):
        configured(*options).call("prepare_learner", model=(model := tiny_model()), role="reference")
        assert hasattr(model.config, "nvfp4") == converted


@pytest.mark.parametrize(
    ("options", "launch", "said"),
    [
        ([], {}, "ratio smooth"),
        ([], {"updates_per_rollout": 1}, None),
        ([], {"updates_per_rollout": 1, "features": [LOOP]}, "ratio smooth"),
        ([], {"has_ratio_pass": False}, "ratio own"),
        (["--nvfp4=preset=w4a16"], {}, None),
        (["--nvfp4=preset=fast"], {}, None),
        (["--nvfp4=preset=fast"], {"features": [LOOP]}, None),
        (["--nvfp4=kv_cache=int8"], {}, "ratio smooth"),
        (["--nvfp4=ratio=own"], {}, "ratio own"),
        (["--nvfp4=ratio=smooth"], {"updates_per_rollout": 1}, "ratio smooth"),
    ],
)
def test_the_ratio_is_smooth_wherever_w4a4_takes_several_updates(capsys, options, launch, said):
    plugins = configured(*options, **{"updates_per_rollout": 4, "has_ratio_pass": True} | launch)
    assert re.findall(r"nvfp4: (ratio \w+)", capsys.readouterr().out) == ([said] if said else [])
    assert (plugins.single("ratio_pass") is not None) == (said == "ratio smooth")


def test_the_smooth_ratio_runs_unquantized_experts_and_then_w4a4_again():
    with pytest.raises(SettingError, match="ratio=smooth needs"):
        configured("--nvfp4", "ratio=smooth")
    plugins = configured(updates_per_rollout=2, has_ratio_pass=True)
    plugins.call("prepare_learner", model=(model := tiny_model()), role="actor")
    before = model(ids := torch.arange(20)[None]).logits
    with plugins.single("ratio_pass")(model):
        smooth = model(ids).logits
    assert torch.equal(model(ids).logits, before) and not torch.equal(smooth, before)
    assert torch.equal(convert(model, ExecutionSpec().unquantized())(ids).logits, smooth)


def test_the_smooth_ratio_also_switches_the_experts_that_megatron_gets():
    plugins, spec = configured(updates_per_rollout=2, has_ratio_pass=True, learner="megatron"), ExecutionSpec()
    layer = plugins.single("replace_experts", config=tiny_config(), role="actor").experts
    inputs = randn(5, 32), torch.arange(5)[:, None] % 2, randn(5, 1), randn(2, 64, 32), randn(2, 32, 32)
    with plugins.single("ratio_pass")(torch.nn.ModuleList()):
        smooth = layer(0, *inputs)
    assert torch.equal(smooth, experts(*inputs, spec.unquantized()))
    assert torch.equal(layer(0, *inputs), experts(*inputs, spec)) and not torch.equal(layer(0, *inputs), smooth)


def test_a_model_that_does_not_fit_one_gpu_is_refused():
    with pytest.raises(SettingError, match="of one GPU"):
        configured(sampler_memory=1000)


TRUNCATED = {"truncation": Truncation(top_p=0.9), "features": [Feature("truncation", "top_p=0.9", "set it to 1")]}


def test_strict_shares_the_truncation_and_still_promises_no_gap(capsys):
    plugins = configured("--nvfp4=top_k=20", "--nvfp4=min_p=0.05", **TRUNCATED)
    assert plugins.single("truncation") == (0.05, 20, 0.9) and plugins.single("stops_on_any_gap")
    said = capsys.readouterr().out
    assert "truncation min_p=0.05, top_k=20, top_p=0.9" in said and "exactly 0" in said
    assert configured().single("truncation") is None


def test_elsewhere_truncation_is_named_as_a_bias(capsys):
    assert configured("--nvfp4=alignment=experts", **TRUNCATED).single("truncation") is None
    assert "top_p=0.9 (set it to 1: the learner does not truncate under alignment=experts)" in capsys.readouterr().out
    with pytest.raises(SettingError, match="top_k=20 would open a gap"):
        configured("--nvfp4=alignment=experts", "--nvfp4=top_k=20")


@pytest.mark.parametrize("option", ["top_k=1", "top_k=-1", "top_k=", "top_k=2.5", "min_p=1", "min_p=nan", "min_p=x"])
def test_bad_truncation_options_are_named(option):
    with pytest.raises(SettingError, match=f"^{option[:6]}"):
        configured("--nvfp4", option)


def test_an_option_may_not_contradict_the_trainer():
    with pytest.raises(SettingError, match="contradicts the trainer's top_k=5"):
        configured("--nvfp4=top_k=20", truncation=Truncation(top_k=5))
