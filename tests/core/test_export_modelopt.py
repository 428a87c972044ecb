"""The ModelOpt form: what carries over, what changes, and the measure of that. tests/vllm has its outside readers."""

import json

import pytest
import torch
from exports import export, report_of, tensors_in
from helpers import DEVICE, randn, relative_error, same_bits
from learning import learner, random_prompts
from tiny import FAMILIES, byte_tokenizer

from nvfp4_plugins import ExecutionSpec, convert, experts, quantize
from nvfp4_plugins.export import streamed
from nvfp4_plugins.export.modelopt import one_outer_scale
from nvfp4_plugins.export.source import open_source
from nvfp4_plugins.export.weights import Weights
from nvfp4_plugins.models.experts import operands
from nvfp4_plugins.models.loading import load_model

MODELOPT = "--format=modelopt"
EXPERT = "model.layers.0.mlp.experts.3"


def test_the_miles_presets_bytes_carry_over(tmp_path, capsys):
    model = learner(tmp_path / "in", ExecutionSpec.preset("miles", bf16_last_layers=0.5))
    got = tensors_in(export(tmp_path / "in", tmp_path / "out", MODELOPT, "--sequences=2"))
    said = capsys.readouterr().out
    assert "bytes carry over" in said and "static scales" in said and "Requantized" not in said
    first, last = (layer.mlp.experts for layer in model.model.layers)
    want = quantize(first.gate_up_proj[3], "expert", four_over_six=True)
    for linear, rows in (("gate_proj", slice(32)), ("up_proj", slice(32, None))):
        assert same_bits(got[f"{EXPERT}.{linear}.weight"], want.codes[rows])
        assert same_bits(got[f"{EXPERT}.{linear}.weight_scale"], want.block_scales[rows])
        assert same_bits(got[f"{EXPERT}.{linear}.weight_scale_2"], want.outer_scale[0])
    assert same_bits(got["model.layers.1.mlp.experts.3.down_proj.weight"], last.down_proj[3].bfloat16())


def test_the_loss_of_the_8_bit_cache_is_named(tmp_path, capsys):
    learner(tmp_path / "in", ExecutionSpec.preset("fast"))
    report = report_of(export(tmp_path / "in", tmp_path / "out", MODELOPT, "--sequences=2", "--tokens=8"))
    assert "8-bit KV cache is lost" in capsys.readouterr().out and "8-bit KV cache is lost" in report["losses"][-1]


def test_requantizing_stays_nearer_to_the_trained_weights_than_quantizing_anew():
    weight = randn(64, 256, spread=0.5) * torch.logspace(-1, 1, 64, device=DEVICE)[:, None]
    weight[5] = 0
    trained = quantize(weight)
    want, got = trained.dequantize(), one_outer_scale(trained).dequantize()
    assert 0 < relative_error(got, want) < relative_error(quantize(weight, "expert").dequantize(), want) / 2
    assert ((got - want).abs() <= want.abs() / 16).all()
    assert not one_outer_scale(quantize(torch.zeros(4, 16))).dequantize().any()


def test_the_reported_change_is_zero_only_where_nothing_is_lost(tmp_path, capsys, monkeypatch):
    learner(tmp_path / "in", ExecutionSpec.preset("w4a16"))

    def run(name, *options):
        return report_of(export(tmp_path / "in", tmp_path / name, MODELOPT, "--sequences=4", *options))[
            "logprob_change"
        ]

    assert run("exact", "--nvfp4=weight_scale=expert") is None and "Change" not in capsys.readouterr().out
    rows, static = run("rows"), run("static", "--nvfp4=activation_scale=row")
    assert 0 < rows["mean"] < static["mean"] < 0.5 and 0 < rows["kl"] < static["kl"]
    assert f"mean {static['mean']:.3g}" in capsys.readouterr().out
    assert not any(name.endswith("input_scale") for name in tensors_in(tmp_path / "rows"))
    monkeypatch.setattr("nvfp4_plugins.export.modelopt.losses", lambda spec: ["none, but measure"])
    assert run("measured", "--nvfp4=weight_scale=expert")["max"] == pytest.approx(0, abs=0.05 * (DEVICE.type == "cuda"))


def test_input_scales_come_from_every_other_prompt(tmp_path):
    model = learner(tmp_path / "in", ExecutionSpec(alignment="experts")).bfloat16()
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path / "in")
    texts = ["Short.", "A prompt that is held out.", "A longer one, which is cut.", "Held out too."]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    out = export(tmp_path / "in", tmp_path / "out", MODELOPT, "--prompts", tmp_path / "prompts.jsonl", "--tokens=20")
    seen = []
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].abs().max()))
    for text in texts[::2]:
        model(torch.tensor([tokenizer(text)["input_ids"][:20]], device=DEVICE))
    assert tensors_in(out)[f"{EXPERT}.up_proj.input_scale"] == pytest.approx(2 * max(seen).item() / 2688, rel=0.01)
    change = report_of(out)["logprob_change"]
    assert (change["calibration_tokens"], change["tokens"]) == (6 + 20, 20 + 13)


def test_the_chat_template_is_not_measured(tmp_path):
    learner(tmp_path / "in", ExecutionSpec())
    byte_tokenizer().save_pretrained(tmp_path / "in")
    chats = [json.dumps([{"role": "user", "content": text}]) for text in ("ab", "xyz")]
    (tmp_path / "chats.jsonl").write_text("\n".join(chats))
    out = export(tmp_path / "in", tmp_path / "out", MODELOPT, "--prompts", tmp_path / "chats.jsonl")
    change = report_of(out)["logprob_change"]
    assert (change["calibration_tokens"], change["tokens"]) == (len("[user]ab[assistant]"), len("xyz") + 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_streamed_pass_equals_the_whole_model(tmp_path, family):
    spec, prompts = ExecutionSpec(alignment="experts"), random_prompts([9, 9])
    learner(tmp_path, spec, family)
    model, weights = convert(load_model(str(tmp_path))), Weights(open_source(str(tmp_path)), spec)

    def run(layer, *inputs):
        return experts(*inputs, *operands(model.get_submodule(weights.layers[layer][0]), spec))

    states, logprobs = streamed.forward(weights, prompts, run, "testing")
    want = model(torch.tensor(prompts, device=DEVICE), use_cache=False).logits.float().log_softmax(-1)
    assert same_bits(logprobs(torch.stack(states)), want)
