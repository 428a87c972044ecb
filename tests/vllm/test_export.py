"""Exports in the real engine: ours through the plugin, and the ModelOpt form through vLLM's own loader."""

import os
import subprocess
import sys

import pytest
import torch
from engines import engine, sample
from exports import change_config, change_tensors, export, report_of
from helpers import DEVICE, GPU, randn, share_equal
from learning import gaps, learner, prompts
from stock_vllm import decoded_experts, stock_engine

from nvfp4_plugins import ExecutionSpec, quantize
from nvfp4_plugins.errors import SyncError
from nvfp4_plugins.export.measure import input_scale, quantize_statically
from nvfp4_plugins.models.layout import PROJECTIONS

STRICT, EXPERTS = (ExecutionSpec(alignment=level, bf16_last_layers=0.5) for level in ("strict", "experts"))


def test_strict_serves_the_trained_policy_with_no_flag(tmp_path):
    model = learner(tmp_path / "in", STRICT)
    with engine(export(tmp_path / "in", tmp_path / "out"), quantization=None) as llm:
        assert gaps(model, sample(llm, prompts())).max() == 0
    with engine(export(tmp_path / "in", tmp_path / "other", "--nvfp4=preset=miles"), quantization=None) as llm:
        assert gaps(model, sample(llm, prompts())).mean() > 0.01


@pytest.mark.extended
def test_vllms_own_model_gives_what_it_gives_from_the_checkpoint(tmp_path):
    learner(tmp_path / "in", STRICT)
    asked, results = prompts(), []
    for folder in (tmp_path / "in", export(tmp_path / "in", tmp_path / "out")):
        with engine(folder, EXPERTS) as llm:
            results.append(sample(llm, asked))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("spec", "name"),
    [(STRICT, "nvfp4.layers.0.3.down_proj.codes"), (EXPERTS, "model.layers.1.self_attn.k_proj.weight")],
    ids=["strict", "experts"],
)
def test_an_export_without_one_tensor_is_refused(tmp_path, spec, name):
    learner(tmp_path / "in", spec)
    change_tensors(export(tmp_path / "in", tmp_path / "out"), lambda tensors: tensors.pop(name))
    with pytest.raises(SyncError, match="the weights lack"), engine(tmp_path / "out", spec):
        pass


def test_another_spec_or_version_is_refused(tmp_path):
    learner(tmp_path / "in", STRICT)
    out = export(tmp_path / "in", tmp_path / "out")
    with pytest.raises(ValueError, match="four_over_six=False against True"):
        engine(out, STRICT.replace(four_over_six=True)).__enter__()
    change_config(out, lambda config: config["quantization_config"].update(version=2))
    with pytest.raises(ValueError, match="format version 2"):
        engine(out).__enter__()


@pytest.mark.extended
def test_an_engine_without_the_plugin_stops(tmp_path):
    learner(tmp_path / "in", STRICT)
    out = export(tmp_path / "in", tmp_path / "out")
    code = f"import vllm; vllm.LLM({str(out)!r}, skip_tokenizer_init=True)"
    hidden = {**os.environ, "VLLM_PLUGINS": "nvfp4_plugins_cpu"}
    done = subprocess.run([sys.executable, "-c", code], env=hidden, capture_output=True, text=True, timeout=300)
    assert done.returncode and "Unknown quantization method: nvfp4_plugins" in done.stderr


@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral"])
def test_stock_vllm_loads_the_modelopt_form_and_decodes_the_trained_weights(tmp_path, family):
    """Layer 1 is quantized and layer 10 is not. Qwen2-MoE has a shared expert, which stays BF16."""
    sizes = {"num_hidden_layers": 11, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
    model = learner(tmp_path / "in", ExecutionSpec.preset("miles"), family, **sizes)
    with stock_engine(export(tmp_path / "in", tmp_path / "out", "--format=modelopt", "--sequences=2")) as llm:
        decoded = decoded_experts(llm)
    assert list(decoded) == list(range(10))
    for layer, weights in decoded.items():
        for projection, got in zip(PROJECTIONS, weights):
            master = getattr(model.model.layers[layer].mlp.experts, projection)
            # vLLM multiplies the two scales first.
            torch.testing.assert_close(got, quantize(master, "expert", True).dequantize(), rtol=3e-7, atol=0)


def test_static_activations_are_measured_as_vllm_quantizes_them():
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant_dequant

    x, largest = randn(64, 128, spread=1.0), 11.5
    assert x.abs().max() > 2 * largest
    theirs = ref_nvfp4_quant_dequant(x, 1 / input_scale(largest).to(DEVICE), 16)
    assert share_equal(quantize_statically(x, largest).dequantize(torch.bfloat16), theirs) > 0.99
    assert share_equal(quantize(x).dequantize(torch.bfloat16), theirs) < 0.5


@pytest.mark.skipif(not GPU, reason="vLLM's NVFP4 experts need a GPU")
def test_stock_vllm_samples_from_the_modelopt_form(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "initializer_range": 0.05}
    model = learner(tmp_path / "in", ExecutionSpec(alignment="experts"), **sizes)
    out = export(tmp_path / "in", tmp_path / "out", "--format=modelopt")
    with stock_engine(out) as llm:
        samples = sample(llm, prompts(), 64)
    seen, reported = gaps(model, samples).mean().item(), report_of(out)["logprob_change"]["mean"]
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.experts.down_proj.mul_(2)
    control = gaps(model, samples).mean().item()
    print(f"mean gap {seen:.4f}, reported {reported:.4f}, with a wrong outer scale {control:.4f}")
    assert reported / 2 < seen < 2 * reported and control > 2 * seen
