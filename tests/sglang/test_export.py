"""Our exports in real SGLang."""

import contextlib
import json

import pytest
from exports import export
from helpers import GPU
from learning import gaps, learner, optimizer_step, prompts
from sglang_engines import SESSIONS, engine, reload, resolved, sample

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.standins.environment import SGLANG_ARGUMENTS

STRICT, EXPERTS = (ExecutionSpec(alignment=level, bf16_last_layers=0.5) for level in ("strict", "experts"))


def test_strict_gap_is_zero_from_an_export_with_no_flag(tmp_path):
    model = learner(tmp_path / "in", STRICT)
    with engine(export(tmp_path / "in", tmp_path / "first"), quantization=None) as started:
        assert gaps(model, sample(started, prompts())).max() == 0
        optimizer_step(model)
        assert gaps(model, sample(started, prompts())).mean() > 0.01
        model.save_pretrained(tmp_path / "in")
        assert reload(started, export(tmp_path / "in", tmp_path / "second")) is None
        assert gaps(model, sample(started, prompts())).max() == 0


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs SGLang's kernel library")
def test_sglangs_own_model_gives_what_it_gives_from_the_checkpoint(tmp_path):
    learner(tmp_path / "in", EXPERTS)
    asked = prompts()[2:3]
    with engine(export(tmp_path / "in", tmp_path / "out"), EXPERTS, quantization=None) as started:
        exported = sample(started, asked, temperature=0)
        assert reload(started, tmp_path / "in") is None
        assert sample(started, asked, temperature=0) == exported

        other = export(tmp_path / "in", tmp_path / "other", "--nvfp4=four_over_six=true")
        assert "four_over_six=True against False" in reload(started, other)
        # SGLang 1.0 goes back to the last weights, and 0.5 cannot.
        with contextlib.nullcontext() if SESSIONS else pytest.raises(ValueError, match="the last weight update failed"):
            assert sample(started, asked, temperature=0) == exported


def test_another_spec_is_refused(tmp_path):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    learner(tmp_path / "in", STRICT)
    overrides = json.dumps({record.KEY: record.make_record(STRICT.replace(four_over_six=True))})
    settings = {"json_model_override_args": overrides, **({} if GPU else SGLANG_ARGUMENTS)}
    with pytest.raises(ValueError, match="four_over_six=False against True"):
        resolved(model_path=str(export(tmp_path / "in", tmp_path / "out")), **settings)


def test_stock_sglang_reads_which_layers_of_the_modelopt_form_are_quantized(tmp_path):
    """Its kernels for them need Blackwell."""
    from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config

    learner(tmp_path / "in", ExecutionSpec(), num_hidden_layers=11)
    out = export(tmp_path / "in", tmp_path / "out", "--format=modelopt", "--sequences=2")
    own, inline = (json.loads((out / name).read_text()) for name in ("hf_quant_config.json", "config.json"))
    modules = [
        f"model.layers.{i}.{name}" for i in (1, 10) for name in ("self_attn.qkv_proj", "mlp.gate", "mlp.experts")
    ]
    for config in map(ModelOptFp4Config.from_config, (own, inline["quantization_config"])):
        assert [name for name in modules if not config.is_layer_excluded(name)] == ["model.layers.1.mlp.experts"]
