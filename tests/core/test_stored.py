"""What released versions wrote opens whole, and means the same policy. See tests/stored/README.md."""

import json

import pytest
import torch
import transformers
from exports import export, report_of, tensors_in
from helpers import ROOT, same_bits
from safetensors.torch import load_file

from nvfp4_plugins import ExecutionSpec, convert, record
from nvfp4_plugins.cli import main
from nvfp4_plugins.diagnosis import page, tables
from nvfp4_plugins.models.layout import expert_modules
from nvfp4_plugins.ops.strict import through_int8_cache
from nvfp4_plugins.prompts.files import load_prompts
from nvfp4_plugins.ranks import ALONE
from nvfp4_plugins.samplers.strict import StrictModel
from nvfp4_plugins.samplers.weights import connect, expert_stores
from nvfp4_plugins.sync.checkpoint import MARK

V1 = ROOT / "tests/stored/v1"
INT8 = ROOT / "tests/stored/v1-int8"
SPEC = ExecutionSpec(weight_scale="expert", four_over_six=True, bf16_last_layers=0.5, alignment="strict")


def learner(spec=None):
    return convert(transformers.AutoModelForCausalLM.from_pretrained(V1 / "checkpoint", dtype=torch.bfloat16), spec)


def distances(layers):
    """Relative to what each expert layer gave then. Another order of the sums moves an output by about 0.4%."""
    then = load_file(V1 / "expert_outputs.safetensors")
    now = [layer(then["hidden"], then["index"], then["weights"]).float() for layer in layers]
    return [((x - then[f"output.{index}"]).norm() / x.norm()).item() for index, x in enumerate(now)]


def test_the_spec_file():
    assert ExecutionSpec.load(V1 / "spec.yaml") == SPEC.replace(alignment="auto")


def test_the_spec_file_with_the_8_bit_cache_gives_its_policy():
    """Its fingerprint, and what attention sees of fixed heads."""
    spec, then = ExecutionSpec.load(INT8 / "spec.yaml"), load_file(INT8 / "heads.safetensors")
    assert spec == ExecutionSpec.preset("fast") and spec.fingerprint == (INT8 / "fingerprint").read_text()
    assert all(map(same_bits, through_int8_cache(*then["given"]), then["seen"]))


def test_the_checkpoints_record_gives_its_policy():
    assert record.recorded_spec(transformers.AutoConfig.from_pretrained(V1 / "checkpoint")) == SPEC
    recorded, other = learner(), learner(SPEC.replace(four_over_six=False))
    assert max(distances(module for _, module in expert_modules(recorded).values())) < 0.01
    assert max(distances(module for _, module in expert_modules(other).values())) > 0.05


def test_the_export_loads_into_the_samplers_model():
    config = transformers.AutoConfig.from_pretrained(V1 / "export")
    assert record.is_export(config) and record.recorded_spec(record.as_trained(config)) == SPEC
    sampler = StrictModel(config, SPEC, ALONE)
    updates = connect(sampler, ALONE, None)
    updates.load(tensors_in(V1 / "export").items())
    updates.finish()
    assert max(distances(store.packed() for store in expert_stores(sampler))) < 0.01
    held = sampler.model.state_dict()
    dense = {name: tensor for name, tensor in learner().state_dict().items() if ".experts." not in name}
    assert len(dense) == 21 and all(same_bits(held[name], tensor) for name, tensor in dense.items())


def test_the_checkpoint_still_exports_to_the_same_bytes(tmp_path):
    then, now = tensors_in(V1 / "export"), tensors_in(export(V1 / "checkpoint", tmp_path / "out"))
    assert then.keys() == now.keys() and all(same_bits(then[name], now[name]) for name in then.keys() - {MARK})


def test_the_export_report_is_still_what_export_writes(tmp_path):
    options = "--format=modelopt", "--sequences=4", "--tokens=8"
    then, now = report_of(V1), report_of(export(V1 / "checkpoint", tmp_path / "out", *options))
    assert then["version"] == now["version"] and ExecutionSpec.from_dict(then["spec"]) == SPEC
    assert then.keys() <= now.keys() and then["logprob_change"].keys() <= now["logprob_change"].keys()
    assert then["logprob_change"]["kl"] == pytest.approx(now["logprob_change"]["kl"], rel=0.9)


def test_the_diagnosis_report_renders_and_informs_a_plan(capsys):
    report = json.loads((V1 / "diagnosis.json").read_text())
    assert all("Clean." in text and SPEC.describe() in text for text in (tables.as_text(report), page.as_html(report)))
    job = "--gpus=1xH100 --batch=8 --horizon=64 --prompt-length=8 --off-policy=0 --sync-interval=1 --max-mismatch=0"
    assert main(["plan", str(V1 / "checkpoint"), *job.split(), f"--report={V1 / 'diagnosis.json'}"]) == 0
    said = capsys.readouterr().out
    assert "0 measured" in said and f"{report['update_noise']['learner']['mean']:.3g}" in said


def test_the_gap_file_is_the_faulty_tokens_context():
    assert load_prompts(V1 / "nvfp4_gap.jsonl", None, 48, 9, 0) == [[5, 6, 7, 8]]
