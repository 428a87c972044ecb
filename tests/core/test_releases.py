"""The families with latent attention, and gpt-oss, under the configs that they were released with."""

import moonshot
import pytest
import transformers
from releases import RELEASES, learners_config, write_config

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.decoder import obstacles
from nvfp4_plugins.decoder.families import describe
from nvfp4_plugins.models import remote_code
from nvfp4_plugins.models.layout import skeleton
from nvfp4_plugins.models.loading import load_tokenizer
from nvfp4_plugins.sync.manifest import Manifest


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_is_described_as_transformers_builds_it(release):
    config = learners_config(release)
    assert obstacles.in_config(config) == []
    description, model = describe(config), skeleton(config)
    assert obstacles.in_model(description, model) == []
    for block, layer in zip(description.body.layers, model.model.layers, strict=True):
        assert block.attention.scale == pytest.approx(layer.self_attn.scaling, rel=1e-12)
        assert getattr(block.attention, "window", None) == getattr(layer.self_attn, "sliding_window", None)
    modules = dict(model.named_modules())
    for path, block in description.walk():
        assert getattr(block, "eps", None) == getattr(modules[path], "variance_epsilon", None), path
    drafts = Manifest(model, ExecutionSpec()).unused.is_outside("model.layers.4.eh_proj.weight")
    assert drafts or not RELEASES[release].get("num_nextn_predict_layers")


@pytest.mark.parametrize("release", ["Moonlight", "Kimi-K2"])
def test_a_trainer_that_trusts_remote_code_still_gets_transformers_model(tmp_path, monkeypatch, release):
    def load():
        config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
        return skeleton(config, trust_remote_code=True)

    write_config(tmp_path, release)
    base = transformers.PreTrainedConfig
    read = base.get_config_dict.__func__
    monkeypatch.setattr(base, "get_config_dict", classmethod(getattr(read, "__wrapped__", read)))
    with pytest.raises(OSError, match="configuration_deepseek"):
        load()
    remote_code.prefer_transformers.__wrapped__()
    assert type(load()) is transformers.DeepseekV3ForCausalLM


def test_remote_code_stays_where_transformers_would_compute_something_else():
    remote_code.drop_remote_code(entries := {**RELEASES["Moonlight"], "topk_method": "greedy"})
    assert "auto_map" in entries


def test_commands_take_no_tokenizer_that_needs_remote_code(tmp_path, capsys):
    moonshot.write_tokenizer(write_config(tmp_path, "Moonlight"))
    assert load_tokenizer(str(tmp_path)) is None and "needs remote code" in capsys.readouterr().err
