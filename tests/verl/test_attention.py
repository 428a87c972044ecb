"""verl's own loading of a model, with its default attention, where flash-attn cannot be used."""

from types import SimpleNamespace

import pytest
import torch
from tiny import byte_tokenizer, tiny_model
from transformers.utils import is_flash_attn_2_available
from verl.workers.config import FSDPEngineConfig, HFModelConfig

from nvfp4_plugins import ExecutionSpec
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.learners.verl import engine, hooked, vocabulary
from nvfp4_plugins.learners.verl.job import Job
from nvfp4_plugins.models import strict
from nvfp4_plugins.plugins.manager import Plugins

pytestmark = pytest.mark.skipif(is_flash_attn_2_available(), reason="flash-attn is installed")


@pytest.fixture
def load(tmp_path, monkeypatch):
    # With a tied head, verl loads without asking for the process's rank.
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)

    def run(role, alignment, reference, masks=False, processor=None, **overrides):
        settings = {"spec": ExecutionSpec(alignment=alignment).to_dict(), "reference": reference}

        job = Job(Plugins({"nvfp4": settings | {"truncation": None}}), 1 << 20, "own", masks, replays_routes=False)
        for module in (engine, hooked, vocabulary):
            monkeypatch.setattr(module, "current_job", lambda: job)
        worker = object.__new__(engine.Engine)  # its constructor needs a process group
        worker.model_config = HFModelConfig(path=str(tmp_path), override_config=overrides)
        worker.model_config.processor = processor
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


@pytest.mark.parametrize("placeholders", [[], [7, 9]])
def test_under_experts_the_learner_hides_the_ids_that_verl_hides_from_vllm(load, placeholders):
    from verl.utils.torch_functional import entropy_from_logits
    from verl.workers.rollout.vllm_rollout.utils import monkey_patch_compute_logits

    ids = torch.randint(10, len(byte_tokenizer()), (2, 9))
    processor = SimpleNamespace(**dict(zip(("image_token_id", "video_token_id"), placeholders)))
    ours, unmasked = (
        load("actor", "experts", "actor", masks, processor, attn_implementation="sdpa") for masks in (True, False)
    )
    unmasked.compute_logits = lambda: unmasked(ids).logits
    monkey_patch_compute_logits(unmasked, len(byte_tokenizer()), placeholders)

    def scores(model, logits):
        chosen = (logits.float() / 0.7).log_softmax(-1).gather(-1, ids[..., None])
        return chosen, *torch.autograd.grad(chosen.sum(), model.get_input_embeddings().weight)

    want = scores(unmasked, unmasked.compute_logits())
    assert all(map(torch.equal, scores(ours, ours(ids).logits), want))
    assert not any(map(torch.equal, scores(unmasked, unmasked(ids).logits), want))
    assert entropy_from_logits(ours(ids).logits / 0.01).isfinite().all()
