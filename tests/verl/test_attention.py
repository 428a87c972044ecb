"""verl's own loading of a model, with its default attention, where flash-attn cannot be used."""

import pytest
from tiny import byte_tokenizer, tiny_model
from transformers.utils import is_flash_attn_2_available
from verl.workers.config import FSDPEngineConfig, HFModelConfig

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.learners.verl import engine
from nvfp4_plugins.models import strict
from nvfp4_plugins.plugins.manager import Plugins

pytestmark = pytest.mark.skipif(is_flash_attn_2_available(), reason="flash-attn is installed")


@pytest.fixture
def load(tmp_path, monkeypatch):
    # With a tied head, verl loads without asking for the process's rank.
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)

    def run(role, alignment, reference, **overrides):
        settings = {"spec": ExecutionSpec(alignment=alignment).to_dict(), "reference": reference}

        class Job:
            plugins, masks_vocabulary, replays_routes = Plugins({"nvfp4": settings}), False, False

        monkeypatch.setattr(engine, "current_job", Job)
        worker = object.__new__(engine.Engine)  # its constructor needs a process group
        worker.model_config = HFModelConfig(path=str(tmp_path), override_config=overrides)
        worker.engine_config, worker.device_mesh, worker._role = FSDPEngineConfig(), None, role
        worker.use_remove_padding, worker.ulysses_sequence_parallel_size = True, 1
        return worker._build_module()

    return run


@pytest.mark.parametrize(("role", "reference"), [("actor", "actor"), ("actor", "bf16"), ("reference", "actor")])
def test_a_strict_model_needs_no_flash_attn_and_its_checkpoints_name_no_attention(load, role, reference):
    model = load(role, "strict", reference)
    assert strict.is_installed(model) and "sdpa" not in model.config.to_json_string()


@pytest.mark.parametrize("case", [("actor", "experts", "actor"), ("reference", "strict", "bf16")])
def test_another_model_never_gets_sdpa_unasked(load, case):
    with pytest.raises(SettingError, match=rf"the {case[0]} model is not strict.* install flash-attn"):
        load(*case)
    model = load(*case, attn_implementation="sdpa")
    assert not strict.is_installed(model) and model.config._attn_implementation == "sdpa"
