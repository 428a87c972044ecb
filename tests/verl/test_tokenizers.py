"""Kimi-K2's and Moonlight's form of tokenizer, with the transformers that verl pins."""

import moonshot
import transformers
from releases import write_config
from transformers.models.auto import tokenization_auto
from verl.utils.tokenizer import hf_tokenizer
from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

from nvfp4_plugins.models import remote_code


def test_a_trusted_tokenizer_runs_its_own_code(tmp_path, monkeypatch):
    def ids(trusted):
        tokenizer = hf_tokenizer(str(tmp_path), trust_remote_code=trusted)
        builder = create_continuous_token_builder(tokenizer, hf_model_type=remote_code.FAMILY)
        return builder.build_initial_tokens([{"role": "user", "content": "7"}])[:-1]

    moonshot.write_tokenizer(write_config(tmp_path, "Moonlight"))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(tokenization_auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", {remote_code.FAMILY})
    base = transformers.PreTrainedConfig
    monkeypatch.setattr(base, "get_config_dict", vars(base)["get_config_dict"])
    assert ids(True) != moonshot.IDS
    remote_code.prefer_transformers.__wrapped__()
    assert ids(True) == moonshot.IDS and ids(False) != moonshot.IDS
    assert remote_code.tokenizer_needs_remote_code(str(tmp_path))
    (tmp_path / "tokenizer.json").touch()
    assert not remote_code.tokenizer_needs_remote_code(str(tmp_path))
