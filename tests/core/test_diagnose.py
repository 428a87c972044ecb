import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import plants
import pytest
import torch
from tiny import FAMILIES, byte_tokenizer, tiny_model

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.cli import main
from nvfp4_plugins.diagnosis.diagnose import Request, diagnose
from nvfp4_plugins.diagnosis.split import odd_rank, whole_call
from nvfp4_plugins.reporting.statistics import Gaps
from nvfp4_plugins.samplers.frozen import Recording

STRICT, EXPERTS = ExecutionSpec(alignment="strict"), ExecutionSpec(alignment="experts")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `model`, and `stale`, which is one small step behind it."""
    torch.manual_seed(0)
    root, model = tmp_path_factory.mktemp("diagnose"), tiny_model(num_hidden_layers=3)
    model.save_pretrained(root / "stale")
    for parameter in model.parameters():
        parameter.data += 1e-3 * torch.randn_like(parameter).sign()
    model.save_pretrained(root / "model")
    return root


def run(folder, spec=STRICT, **changes):
    settings = {"learner_spec": spec, "sampler_spec": spec, "sequences": 8, "tokens": 12, "control": False}
    return diagnose(Request(str(folder / "model"), "transformers", **settings | changes))


def causes(report):
    return [(finding["cause"], finding["layer"]) for finding in report["findings"]]


def test_a_clean_pair_is_called_clean_beside_its_control(folder):
    report = run(
        folder, control=True, temperature=0.7, step_size=1e-4, engine_arguments={"attn_implementation": "eager"}
    )
    assert causes(report) == [("clean", None)] and report["alignment"] == "strict" and report["tokens"] == 96
    assert report["logprob_gap"]["max"] == report["controls"]["context_swap"] == 0
    assert report["difference_from_control"]["intervals"]["mean"][1] < 0 < report["bf16_control"]["mean"]
    assert report["update_noise"]["learner"]["mean"] > 2 * report["update_noise"]["bf16"]["mean"] > 0


@pytest.mark.parametrize("spec", [STRICT, EXPERTS], ids=["alone", "amid drift"])
@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ({"prepare_sampler": plants.weight_byte}, ("weight_bytes", 1), "down_proj.codes of expert 3"),
        ({"prepare_sampler": plants.scale}, ("weight_scale", 1), "gate_up_proj.block_scales of expert 2"),
        ({"prepare_sampler": plants.route}, ("routing", 1), "not by near ties"),
        ({"sampler_temperature": 0.6}, ("temperature", None), r"temperature of 0\.(59|60|61)"),
        ({"sampler_model": "stale"}, ("stale_weights", 0), "another version"),
        ({"sampler_spec": EXPERTS.replace(activation_scale="tensor")}, ("activation_scale", 0), "In the sampler"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_planted_fault_is_named(folder, monkeypatch, spec, fault, cause, words):
    monkeypatch.chdir(folder)
    report = run(folder, spec, engine_arguments={"attn_implementation": "eager"}, **fault)
    assert causes(report)[0] == cause and re.search(words, report["findings"][0]["text"])
    assert {name for name, _ in causes(report)[1:]} <= {"attention"}


def test_ranks_are_compared_from_the_earliest_token_on():
    ones, index = torch.ones(5, 4), torch.tensor([[0, 1]] * 9)
    first = Recording(ones, index, torch.full((9, 2), 0.5), ones, partial=False)
    late, early = (ones.index_fill(0, torch.tensor([row]), 2) for row in (3, 1))
    assert odd_rank([[first, first._replace(ids=index.flip(1))]]) is None
    assert odd_rank([[first, first, first._replace(hidden=late, output=early)]]) == (2, "expert outputs", -4, 1)
    assert odd_rank([[first, first], [first, first._replace(ids=index + 1)]])[:3] == (1, "routes", -5)
    terms = [first._replace(partial=True), first._replace(output=early, partial=True)]
    assert odd_rank([terms]) is None and torch.equal(whole_call(terms).output, ones + early)


def test_another_attention_kernel_is_named_and_its_drift_is_not_blamed_on_the_experts(folder):
    report = run(folder, EXPERTS, engine_arguments={"attn_implementation": "eager"})
    assert causes(report) == [("attention", 0)] and report["alignment"] == "experts"
    assert all(layer["equal_inputs"]["output"] == 0 < layer["fixed_routes"]["fc2"] for layer in report["layers"])
    assert all(layer["equal_inputs"]["codes"] == 0 < layer["fixed_routes"]["codes"] for layer in report["layers"])


def test_fixed_routes_tell_a_route_from_arithmetic(folder):
    controls = run(folder, prepare_sampler=plants.route)["controls"]
    assert controls["mean_gap_fixed_routes"] == 0 < controls["mean_gap_own_routes"]


@pytest.mark.parametrize(
    ("learner", "words"),
    [
        (None, "weight_scale=none against row"),
        (STRICT.replace(four_over_six=True), "four_over_six=True against False"),
        (STRICT.replace(swiglu_cast="after"), "swiglu_cast=after against before"),
        (STRICT.replace(router_weight="before_fc2"), "router_weight=before_fc2"),
    ],
)
def test_different_specs_are_named(folder, learner, words):
    report = run(folder, learner_spec=learner)
    first = report["findings"][0]
    assert (first["cause"], first["boundary"], report["alignment"]) == ("spec", "operands", "none") and words in first[
        "text"
    ]


def test_preset_fast_is_clean_and_a_cache_of_another_kind_is_named(folder):
    fast = ExecutionSpec.preset("fast")
    assert causes(run(folder, fast)) == [("clean", None)]
    report = run(folder, fast, sampler_spec=fast.replace(kv_cache="bf16"))
    assert causes(report) == [("spec", 0)] and "learner has kv_cache=int8" in report["findings"][0]["text"]


def test_a_shared_tensor_scale_fails_the_context_swap(folder):
    report = run(folder, EXPERTS.replace(activation_scale="tensor"))
    assert causes(report)[0] == ("activation_scale", 0) and report["controls"]["context_swap"] > 0.01


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt_oss"])  # its learner is eager too
def test_plain_bf16_in_every_family(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path / "model")
    report = run(tmp_path, None, engine_arguments={"attn_implementation": "eager"})
    assert [cause for cause, _ in causes(report)] == ["attention"] and 0 < report["logprob_gap"]["mean"] < 0.1


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3", "gpt_oss"])
def test_a_strict_pair_with_delta_nets_latent_attention_or_windows_is_clean(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path / "model")
    report = run(tmp_path, sequences=2, tokens=4)
    assert causes(report) == [("clean", None)] and report["alignment"] == "strict"


def test_statistics_are_right_and_intervals_respect_the_clusters():
    random, prompts = np.random.default_rng(0), np.repeat(np.arange(40), 50)
    differences = random.standard_t(3, 2000) * 0.1 * random.lognormal(0, 1, 40)[prompts]
    sizes, got = np.abs(differences), Gaps(differences, prompts, 40, 0).summary()
    assert [got["p99"], got["p99.9"], got["max"]] == np.quantile(
        sizes, [0.99, 0.999, 1], method="inverted_cdf"
    ).tolist()
    assert got["outside_clip_fraction"] == np.mean((np.exp(differences) < 0.8) | (np.exp(differences) > 1.28))
    low, high = got["intervals"]["mean"]
    assert got["mean"] == pytest.approx(sizes.mean())
    assert high - low == pytest.approx(3.92 * sizes.reshape(40, 50).mean(1).std() / 40**0.5, rel=0.15)
    paired = Gaps(sizes + 0.01, prompts, 40, 0).summary(minus=Gaps(sizes, prompts, 40, 0))
    assert paired["intervals"]["mean"] == pytest.approx([0.01, 0.01])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href", "onerror"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_command_writes_both_reports_and_prompts_stay_text(folder, tmp_path, capsys):
    attack = "<img src=x onerror=1>&amp;</td>"
    model = shutil.copytree(folder / "model", tmp_path / "<script>")
    byte_tokenizer().save_pretrained(model)
    (tmp_path / "prompts.txt").write_text(attack)
    command = ["diagnose", str(model), "--sampler=transformers", "--sequences=4", "--tokens=4", "--max-gap=0"]
    files = [f"--{name}={tmp_path}/{file}" for name, file in (("prompts", "prompts.txt"), ("json", "a"), ("html", "b"))]
    assert main([*command, *files, "--learner-nvfp4", "bf16"]) == 1
    assert "At the operands of layer 0" in capsys.readouterr().out
    report, page = json.loads((tmp_path / "a").read_text()), Page((tmp_path / "b").read_text())
    assert (report["version"], report["alignment"], report["tokens"]) == (1, "none", 16)
    assert 0 < report["logprob_gap"]["mean"] <= report["logprob_gap"]["p99"] <= report["logprob_gap"]["max"]
    assert attack in page.text and page.tags.count("svg") == 2 and not {"img", "script"} & set(page.tags)
    assert main(command) == 0 and "Clean." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nvfp4", "prest=miles"], "did you mean 'preset'"),
        (["--nvfp4", "bf16", "--nvfp4", "preset=miles"], "takes no KEY=VALUE"),
        (["--json", "no/such/folder.json"], "cannot write"),
        (["--prompts", "a.jsonl", "--json", "a.jsonl"], "different files"),
        (["--prompts", "missing.txt"], "missing.txt"),
        (["--tokens", "4000"], "more than the model has"),
        (["--sampler", "vllm"], "vllm is not installed"),
    ],
)
def test_bad_arguments_get_one_line(folder, capsys, arguments, message):
    assert main(["diagnose", str(folder / "model"), "--sampler=transformers", *arguments]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
