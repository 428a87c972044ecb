"""`nvfp4 dequantize`, and `nvfp4 plan` on the same configs."""

import functools
import json
import re
import sys

import moonshot
import pytest
import torch
import transformers
from exports import change_config, tensors_in
from published import (
    BLOCK,
    FP8,
    KIMI,
    MXFP4,
    as_fp8,
    as_mxfp4,
    compare_with_stock,
    dequantize,
    differing,
    int4,
    publish,
    stock_state,
    write_tensors,
)
from tiny import tiny_config

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.cli import main

WEIGHT = "model.layers.1.mlp.experts.2.up_proj.weight"
SCALE = f"{WEIGHT}_scale_inv"


@pytest.fixture
def checkpoint(tmp_path):
    return publish(tmp_path / "in", FP8, as_fp8)


def refusal(checkpoint, capsys):
    capsys.readouterr()
    assert main(["dequantize", str(checkpoint), str(checkpoint.parent / "out")]) == 2
    assert not list(checkpoint.parent.glob("out*"))
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("scales", [torch.float32, torch.bfloat16], ids=str)
def test_block_fp8_equals_transformers_own_loading(tmp_path, scales):
    pytest.importorskip("accelerate")
    checkpoint = publish(tmp_path / "in", FP8, functools.partial(as_fp8, scales=scales))
    config = transformers.FineGrainedFP8Config(weight_block_size=(BLOCK, BLOCK), dequantize=True)
    compare_with_stock(checkpoint, tmp_path, "_scale_inv", quantization_config=config)


def test_mxfp4_equals_transformers_own_loading(tmp_path):
    pytest.importorskip("accelerate")
    sizes = {"num_local_experts": 4, "intermediate_size": 96, "head_dim": 16}
    checkpoint = publish(tmp_path / "in", MXFP4, as_mxfp4, "gpt_oss", **sizes)
    compare_with_stock(checkpoint, tmp_path, "_scales", quantization_config=transformers.Mxfp4Config(dequantize=True))


def test_a_partial_block_keeps_the_block_size_of_the_config(tmp_path):
    """24 rows make two blocks, of 16 and 8. From the scales' shape alone, transformers would infer 12 and 12."""
    checkpoint = publish(tmp_path / "in", FP8, as_fp8, "deepseek_v3", intermediate_size=40, kv_lora_rank=16)
    stored, ours = tensors_in(checkpoint), tensors_in(dequantize(checkpoint, tmp_path / "out"))

    def expected(name, height):
        rows, columns = stored[name].shape
        scales = stored[f"{name}_scale_inv"].repeat_interleave(height, 0).repeat_interleave(BLOCK, 1)
        return (stored[name].float() * scales[:rows, :columns]).bfloat16()

    theirs = {name: expected(name, BLOCK) if f"{name}_scale_inv" in stored else stored[name] for name in ours}
    assert differing(ours, theirs) == [] and ours.keys() == {name for name in stored if "_scale_inv" not in name}
    name = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
    assert len(ours[name]) == 24 and not torch.equal(ours[name], expected(name, 12))


def test_a_tokenizer_that_needs_remote_code_is_kept_and_named(tmp_path, capsys):
    checkpoint = moonshot.write_tokenizer(publish(tmp_path / "in", FP8, as_fp8, "deepseek_v3"))
    assert (dequantize(checkpoint, tmp_path / "out") / "tokenization_moonshot.py").is_file()
    assert "wrong token ids without trust_remote_code" in capsys.readouterr().out


def test_other_files_are_kept_and_kimi_loads_without_remote_code(tmp_path):
    checkpoint = publish(tmp_path / "in", FP8, as_fp8, "deepseek_v3")
    plain = json.loads((checkpoint / "config.json").read_text())
    change_config(checkpoint, lambda config: config.update(KIMI))
    kept = ["LICENSE", "tiktoken.model", "inference/configs/config.json"]
    dropped = ["original/model.safetensors", ".cache/lock", "inference/.git/HEAD"]
    for name in kept + dropped:
        (checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
        (checkpoint / name).write_text(name)
    before = {path: path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()}
    out = dequantize(checkpoint, tmp_path / "out")
    assert [(out / name).read_text() for name in kept] == kept and not any((out / name).exists() for name in dropped)
    assert json.loads((out / "config.json").read_text()) | {"quantization_config": FP8} == plain
    assert stock_state(out)["model.layers.1.mlp.gate.e_score_correction_bias"].any()
    assert before == {path: path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "nothing to decode"),
        ("fp8", "malformed"),
        ({"quant_method": "awq"}, 'quant_method="awq"'),
        (record.export_quantization(ExecutionSpec()), "by `nvfp4 export`"),
        (FP8 | {"weight_block_size": None}, "weight_block_size=null"),
        (FP8 | {"activation_scheme": "static"}, 'activation_scheme="static"'),
        (FP8 | {"weight_block_size": [32, 32]}, r"_scale_inv has shape \(.*implies"),
        (MXFP4, "is F8_E4M3, but lacks its scales or is no part of MXFP4"),
        (int4(num_bits=8), "num_bits=8"),
        (int4(symmetric=False), "symmetric=false"),
        (int4(actorder="group"), 'actorder="group"'),
        (int4() | {"format": "nvfp4-pack-quantized"}, 'format="nvfp4-pack-quantized"'),
        (int4() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (int4() | {"config_groups": None}, "malformed"),
        (int4(), "`pip install compressed-tensors`"),
    ],
)
def test_other_forms_are_refused_by_name(checkpoint, capsys, monkeypatch, settings, message):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    change_config(checkpoint, lambda config: config.update(quantization_config=settings))
    assert re.search(message, refusal(checkpoint, capsys))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(SCALE), f"{WEIGHT} is F8_E4M3, but lacks its scales"),
        (lambda tensors: tensors.pop(WEIGHT), f"lacks {WEIGHT}"),
        (lambda tensors: (tensors.pop(WEIGHT), tensors.pop(SCALE)), "lacks up_proj of expert 2"),
        (lambda tensors: tensors.update({WEIGHT: tensors[WEIGHT].bfloat16()}), f"{WEIGHT} is BF16"),
        (lambda tensors: tensors[SCALE].fill_(torch.nan), f"{WEIGHT} decodes to a NaN"),
    ],
)
def test_damaged_tensors_are_named(checkpoint, capsys, change, message):
    change(tensors := {name: tensor.clone() for name, tensor in tensors_in(checkpoint).items()})
    write_tensors(checkpoint, tensors)
    assert message in refusal(checkpoint, capsys)


@pytest.mark.parametrize("name", ["config.json", "part-1.safetensors", "model.safetensors.index.json"])
def test_truncated_and_missing_files_are_named(checkpoint, capsys, name):
    (checkpoint / name).write_bytes((checkpoint / name).read_bytes()[:100])
    assert name in refusal(checkpoint, capsys)
    (checkpoint / name).unlink()
    assert name in refusal(checkpoint, capsys)


@pytest.mark.parametrize(
    ("family", "entries"),
    [("qwen3_moe", {"quantization_config": FP8}), ("deepseek_v3", {"quantization_config": int4(), **KIMI})],
)
def test_a_plan_needs_only_the_config(tmp_path, capsys, family, entries):
    arguments = ["plan", str(tmp_path), "--gpus=2xH100", "--batch=8", "--horizon=64", "--off-policy=0"]
    arguments += ["--prompt-length=16", "--precision=nvfp4"]
    tiny_config(family).save_pretrained(tmp_path)
    assert main(arguments) == 0
    plain = capsys.readouterr().out
    change_config(tmp_path, lambda config: config.update(entries))
    assert main(arguments) == 0
    note, plan = capsys.readouterr().out.split("\n\n", 1)
    assert plan == plain and f"`nvfp4 dequantize {tmp_path} OUT`" in note
    assert main([*arguments, f"--html={tmp_path}/config.json"]) == 2
