"""`nvfp4 plan` as a user meets it, with reports that `nvfp4 diagnose` really wrote."""

import json
import random
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from plans import FAST, STRICT, make_job, qwen3, qwen3_config
from tiny import tiny_config, tiny_model

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.cli import main
from nvfp4_plugins.planning.gpus import GPUS, Cluster
from nvfp4_plugins.planning.memory import misfit, placements
from nvfp4_plugins.planning.mismatch import Measurement
from nvfp4_plugins.planning.search import evaluate, recommend

SMALL = "--gpus=4xH100", "--batch=8", "--horizon=256", "--prompt-length=16"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("plan")
    tiny_model().save_pretrained(root / "model")
    qwen3_config().save_pretrained(root / "30b")
    tiny_config(num_experts_per_tok=7).save_pretrained(root / "greedy")
    tiny_config(nvfp4=record.make_record(ExecutionSpec.preset("miles", alignment="quantizer"))).save_pretrained(
        root / "miles"
    )
    tiny_config(nvfp4=record.make_record(FAST)).save_pretrained(root / "fast")
    tiny_config("mixtral").save_pretrained(root / "mixtral")
    tiny_config("llama").save_pretrained(root / "dense")
    arguments = "--sampler=transformers", "--sequences=4", "--tokens=8", "--step-size=1e-4"
    assert main(["diagnose", str(root / "model"), *arguments, f"--json={root}/report.json"]) == 0
    return root


@pytest.fixture
def plan(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(*arguments, model="model"):
        capsys.readouterr()
        return main(["plan", model, *SMALL, *arguments]), "".join(capsys.readouterr())

    return run


def rows(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines() if re.search(r"% .*% .*%", line)]


def chosen(text):
    (row,) = (row for row in rows(text) if row[0].startswith(">"))
    return row


def test_without_a_report_the_mismatch_is_unknown_and_no_staleness_is_recommended(plan):
    code, text = plan()
    assert code == 0 and len(rows(text)) == 4 * (1 + 3 * 3) and {row[-1] for row in rows(text)} == {"unknown"}
    assert chosen(text)[1] == "0" and "trainer_mode=sync" in text
    assert plan("--off-policy=0") == plan("--off-policy=0") != plan("--off-policy=0", "--seed=1")


def test_a_report_covers_its_own_spec_and_its_control_alone(plan, folder):
    report = json.loads((folder / "report.json").read_text())
    knobs = "--off-policy=0 --sync-interval 1 2 --backward dequantized original --bf16-last-layers 0.15 0.5"
    found = {(row[0].lstrip("> "), row[2]): row[-1] for row in rows(plan("--report=report.json", *knobs.split())[1])}
    assert found.pop(("bf16", "1")) == f"{report['bf16_control']['mean']:.3g} measured"
    assert found.pop(("bf16", "2")).endswith("modelled")
    for name in ("nvfp4", "nvfp4 backward=original"):
        assert found.pop((name, "1")) == "0 measured"
        value, basis = found.pop((name, "2")).split()
        assert (float(value), basis) == (pytest.approx(report["update_noise"]["learner"]["mean"] / 2, 0.1), "modelled")
    assert len(found) == 14 and set(found.values()) == {"unknown"}


def test_the_spec_that_the_model_records_is_kept_or_the_change_is_named(plan):
    code, text = plan("--off-policy=0", model="miles")
    assert code == 0 and len(rows(text)) == 1 and "(preset miles)" in text and "keeps the spec" in text
    assert "--nvfp4=weight_scale=expert" in text and "--nvfp4=alignment=strict" in text
    assert (
        "it has weight_scale=expert against row" in plan("--off-policy=0", "--nvfp4=preset=default", model="miles")[1]
    )
    assert "trains in BF16, and so changes" in plan("--off-policy=0", "--precision=bf16", model="miles")[1]


def test_the_flags_name_the_cache_where_the_default_or_the_recorded_spec_has_another(plan):
    code, text = plan("--off-policy=0", "--precision=nvfp4", "--nvfp4=preset=fast", "--report=report.json")
    assert code == 0 and "(preset fast)" in text and "--nvfp4=kv_cache=int8" in text
    assert chosen(text)[-1] == "unknown"  # the report is of the default preset
    assert "--nvfp4=kv_cache=bf16" in plan("--off-policy=0", "--nvfp4=preset=default", model="fast")[1]
    assert "kv_cache" not in plan("--off-policy=0", "--precision=nvfp4")[1]


def test_a_sampler_has_only_sizes_that_split_the_kv_heads():
    shape = qwen3(4, num_attention_heads=24, num_key_value_heads=6)
    assert {each.sampler.tensor for each in placements(make_job(shape, "8xH100"))} == {1, 2}


def test_the_budget_decides(plan):
    knobs = "--report=report.json", "--sync-interval", "1", "4"
    code, text = plan(*knobs, "--max-mismatch=0", "--precision=nvfp4")
    assert code == 0 and chosen(text)[1:3] == ["0", "1"] and "ppo_mini_batch_size=8" in text
    assert chosen(plan(*knobs, "--max-mismatch=100")[1])[1] != "0"
    code, text = plan(*knobs, "--max-mismatch=1e-9", "--off-policy=2")
    assert code == 1 and "no setting stays within 1e-09" in text and "trainer." not in text


@pytest.mark.parametrize("seed", range(8))
def test_no_runnable_setting_within_the_budget_is_faster(seed):
    draw, work = random.Random(seed), {"batch": 16, "seed": seed}
    known = [Measurement(spec, "", 1e-6, draw.random(), draw.random(), draw.random()) for spec in (STRICT, None)]
    options = [{"spec": None}, {}, {"precision": "mxfp8"}, {"spec": STRICT.replace(bf16_last_layers=0)}]
    jobs = [make_job(qwen3(), "16xH100", work=work, off_policy=limit, **each) for each in options for limit in (0, 2)]
    found = [evaluate(job, known) for job in jobs]
    assert [row.mismatch is None for row in found] == [False] * 4 + [True] * 4
    assert found[0].mismatch < found[1].mismatch and found[2].mismatch < found[3].mismatch
    for budget in (row.mismatch for row in found[:4]):
        within = [row for row in found[:4] if row.mismatch <= budget]
        assert recommend(found, budget)[0].speed == max(row.speed for row in within)


def test_the_rounding_is_drawn_afresh_only_once():
    measured = Measurement(STRICT, "", 1e-6, gap=0.0, noise=0.4, bf16_noise=0.1)
    assert [measured.expected(lag) for lag in np.eye(11)[[0, 1, 10]]] == pytest.approx([0, 0.4, 0.5])


@pytest.mark.parametrize("seed", range(20))
def test_what_is_said_to_fit_leaves_each_part_its_room(seed):
    draw = random.Random(seed)
    cluster = Cluster(draw.choice([1, 3, 6, 8, 24, 64]), draw.choice(list(GPUS.values())))
    split, shape = draw.choice([0, *cluster.splits()]), qwen3(draw.choice([4, 48]))
    job = make_job(shape, str(cluster), draw.choice([None, STRICT, FAST]), off_policy=1, sampler_gpus=split)
    for each in placements(job):
        assert each.sampler.gpus * each.weight_bytes >= job.weight_bytes and each.pass_tokens >= job.work.longest
        if not misfit(job, each):
            token = shape.cache_bytes(each.sampler.tensor, job.setting.kv_cache)
            sampler = each.weight_bytes + each.cache_tokens * token
            resting = 0 if each.offload else 12 * shape.parameters / job.learner_gpus
            assert sampler < each.sampler_share * cluster.gpu.memory < cluster.gpu.memory - resting
            assert 20 * shape.parameters / job.learner_gpus < each.learner_bytes <= 0.95 * cluster.gpu.memory


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--gpus=2xH100", "a learner on 2"),
        ("--gpus=24xH100 --off-policy=0 --learner=fsdp2", "multiple of 12"),
        ("--gpus=8xH200 --precision=fp8", "only a baseline"),
        ("--gpus=8xB200 --precision=mxfp8", "can run none"),
    ],
)
def test_nothing_is_recommended_that_cannot_run(plan, arguments, words):
    code, text = plan(*arguments.split(), model="30b")
    assert code == 1 and words in text and "Nothing is recommended" in text and "trainer." not in text


@pytest.mark.parametrize("gpus", [5, 7, 24, 40])
def test_the_default_batch_divides_among_the_gpus(folder, capsys, gpus):
    assert main(["plan", str(folder / "30b"), f"--gpus={gpus}xB200", "--off-policy=0", "--precision=bf16"]) == 0
    mini_batch = int(re.search(r"ppo_mini_batch_size=(\d+)", capsys.readouterr().out)[1])
    assert 8 * mini_batch % gpus == 0 and 128 <= mini_batch < 128 + gpus


def test_the_page_has_both_plots_and_keeps_text_as_text(plan, folder):
    (folder / "<b>&").symlink_to("model")
    assert plan("--report=report.json", "--html=plan.html", model="<b>&")[0] == 0
    page = (folder / "plan.html").read_text()
    plots = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page, re.S)]
    assert [len(plot.findall(".//*[@id='legend_1']//{*}text")) for plot in plots] == [4, 2]
    assert "&lt;b&gt;&amp;" in page and "<b>" not in page and "trainer.v1.trainer_mode" in page


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        ("model", "--gpus=H100", "such as 8xH100"),
        ("model", "--gpus=8xH10", "did you mean 'H100'"),
        ("model", "--gpus=0xH100", "1 to 8 GPUs"),
        ("model", "--gpus=12xH100", "whole nodes"),
        ("model", "--sampler-gpus=4", "multiple of 1 below 4"),
        ("model", "--sampler-gpus=2 --off-policy=0", "run ahead"),
        ("model", "--sync-interval=3", "cannot be divided"),
        ("model", "--horizon=500", "the model has 512"),
        ("model", "--median-length=257", "beyond --horizon"),
        ("model", "--shared-experts=quantized", "no shared experts"),
        ("model", "--bf16-last-layers=15", "write 0.15"),
        ("model", "--nvfp4=activation_scale=tensor", "not modelled"),
        ("model", "--nvfp4=preset=fast --nvfp4=alignment=experts", "needs strict alignment"),
        ("model", "--nvfp4=presett=miles", "did you mean 'preset'"),
        ("model", "--nvfp4=ratio=none", "ratio=auto or ratio=own"),
        ("model", "--max-mismatch=0.1", "needs a --report"),
        ("model", "--off-policy 1 2 3 4 5 6 7 8 9 --sync-interval 1 2 4 8", "432 settings"),
        ("model", "--html=missing/plan.html", "cannot write"),
        ("model", "--html=report.json/plan.html", "cannot write"),
        ("model", "--html=report.json --report=./report.json", "different files"),
        ("model", "--report=missing.json", "No such file"),
        ("model", "--report=model/config.json", "it lacks 'version'"),
        ("model", "--report=model/model.safetensors", "not valid JSON"),
        ("30b", "--report=report.json", "2 expert layers, not 48"),
        ("mixtral", "--learner=megatron", "use --learner fsdp2"),
        ("greedy", "", "but 6 experts"),
        ("dense", "", "needs a MoE model"),
        ("./missing", "", "cannot read the model"),
    ],
)
def test_bad_input_is_named(plan, model, arguments, words):
    code, text = plan(*arguments.split(), model=model)
    assert code == 2 and words in text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "upgrade"),
        ({"logprob_gap": {"mean": None}}, "mean of null"),
        ({"update_noise": {"step_size": 0}}, "learning rate"),
        ({"sampler": {"spec": None, "temperature": 1.0}}, "two sides differ"),
        ({"layers": 2}, "other types"),
    ],
)
def test_a_report_that_cannot_serve_is_refused(plan, folder, change, words):
    changed = json.loads((folder / "report.json").read_text()) | change
    (folder / "changed.json").write_text(json.dumps(changed), encoding="utf-16")  # as PowerShell saves it
    code, text = plan("--report=changed.json")
    assert code == 2 and words in text
