"""Speculation with a model's own layer for multi-token prediction, in real vLLM."""

import contextlib
from unittest import mock

import pytest
import torch
from engines import engine, sample, scheduling_ahead, sync, worker_of
from helpers import DEVICE, GPU
from learning import gaps, learner, optimizer_step, random_prompts
from mtp_layers import StockMtp
from safetensors.torch import load_file
from tiny import MROPE
from verifier import verification
from workers import receive

from nvfp4_plugins import ExecutionSpec, record
from nvfp4_plugins.errors import SettingError, SyncError
from nvfp4_plugins.samplers.vllm.patch_points import has_v1_runner
from nvfp4_plugins.sync.sender import Sender

MTP = {"method": "mtp", "num_speculative_tokens": 2}
SMALL = {"vocab_size": 8}
"""So few ids that a random layer's drafts are often right."""
SPEC = ExecutionSpec.preset("w4a16")
pytestmark = pytest.mark.skipif(not has_v1_runner(), reason="needs vLLM's V1 runner")


@contextlib.contextmanager
def drafting(llm):
    """Collects each draft with the text that it follows."""
    runner, drafts = worker_of(llm).model_runner, []
    own = runner.sample_tokens

    def sample_tokens(*arguments):
        output = own(*arguments)
        for name, draft in zip(runner.input_batch.req_ids, runner._draft_token_ids.tolist()):
            if (request := runner.requests[name]).output_token_ids and draft:
                drafts.append(([*request.prompt_token_ids, *request.output_token_ids], draft))
        return output

    with mock.patch.object(runner, "sample_tokens", sample_tokens):
        yield drafts


def rollout(llm, model):
    """Checks the gap, and returns some of the drafts. The last prompt's prefill is split."""
    with verification() as counts, drafting(llm) as drafts:
        samples = sample(llm, random_prompts([1, 9, 30, 56, 58], 8), 20)
    assert gaps(model, samples).max() == 0 and counts["accepted"] < counts["drafted"]
    assert GPU or counts["accepted"] > 0  # with a GPU's seed, DeepSeek-V3's random layer guesses no token right
    return drafts[::3]


def sleep_and_wake(llm):
    """vLLM cannot sleep on a CPU. There we do what level 2 does: keep the policy's buffers, and lose all else."""
    if GPU:
        llm.sleep(level=2)
        llm.wake_up()
        return
    runner = worker_of(llm).model_runner
    saved = {name: buffer.clone() for name, buffer in runner.model.named_buffers()}
    for parameter in (*runner.model.parameters(), *runner.drafter.model.parameters()):
        parameter.data.view(torch.uint8).fill_(0x7F)
    for name, buffer in runner.model.named_buffers():
        buffer.data.copy_(saved[name])


@pytest.mark.extended
@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "glm4_moe_lite"])
def test_the_drafts_come_from_the_checkpoints_layer_and_follow_updates(tmp_path, family, capfd):
    """The engine starts as under verl, with dummy weights."""
    spec = SPEC.replace(kv_cache="int8") if family == "glm4_moe" else SPEC
    model = learner(tmp_path, spec, family, num_nextn_predict_layers=1, **SMALL)
    stored, other = StockMtp(family, **SMALL).add_to(tmp_path), StockMtp(family, **SMALL)

    def assert_drafts_with(layer, control):
        drafts = rollout(llm, model)
        found = layer.agreement(model, spec, drafts), control.agreement(model, spec, drafts)
        assert found[0].min() > 0.9 and found[1].min() < 0.6, found

    settings = {"load_format": "dummy", "enable_sleep_mode": GPU, "async_scheduling": False}
    with engine(tmp_path, speculative_config=dict(MTP), **settings) as llm:
        assert f"the MTP layer drafts with its weights from {tmp_path}" in capfd.readouterr().out
        optimizer_step(model, lr=0.1)  # so that the embedding and the head differ from the checkpoint's
        sleep_and_wake(llm)
        sync(llm, model)
        assert_drafts_with(stored, other)

        model.save_pretrained(tmp_path / "new")
        other.add_to(tmp_path / "new")
        tensors, load = load_file(tmp_path / "new/model.safetensors"), worker_of(llm).get_model().load_weights
        load(item for item in tensors.items() if "hnorm" not in item[0])
        with pytest.raises(SyncError, match=r"in the MTP layer, the weights lack model\.layers\.2\.hnorm\.weight"):
            sample(llm, [[1]])
        with pytest.raises(SyncError, match="in the MTP layer"):
            sync(llm, model)
        load(tensors.items())
        assert_drafts_with(other, stored)

        # As from Megatron, which holds the layer.
        receive(
            worker_of(llm),
            Sender(model, record.recorded_spec(model.config))(model.state_dict() | stored.state(2), DEVICE, 5000, 2),
        )
        assert_drafts_with(stored, other)
        assert "the MTP layer now drafts with the weights that the weight updates bring" in capfd.readouterr().out


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe"])
def test_a_family_with_delta_nets_drafts_with_its_layer(tmp_path, family):
    model, rope = learner(tmp_path, SPEC, family, **SMALL), {"rope_parameters": dict(MROPE)} if "3_5" in family else {}
    stored, other = StockMtp(family, **SMALL, **rope).add_to(tmp_path), StockMtp(family, **SMALL, **rope)
    with engine(tmp_path, speculative_config=dict(MTP), async_scheduling=False, enable_prefix_caching=False) as llm:
        sync(llm, model)
        drafts = rollout(llm, model)
    found = stored.agreement(model, SPEC, drafts), other.agreement(model, SPEC, drafts)
    assert found[0].min() > 0.9 and found[1].min() < 0.6, found


@pytest.mark.extended
def test_a_checkpoint_without_the_layer_is_refused_unless_another_has_it(tmp_path):
    """FSDP saves such checkpoints. The second engine also drafts only for small batches, up to its longest length."""
    model = learner(tmp_path / "trained", SPEC, "glm4_moe", num_nextn_predict_layers=1, **SMALL)
    with pytest.raises(SettingError, match=r"the weights lack model\.layers\.2\.enorm.* speculative_config\.model"):
        engine(tmp_path / "trained", speculative_config=dict(MTP)).__enter__()
    torch.set_default_dtype(torch.float32)
    learner(tmp_path / "released", SPEC, "glm4_moe", **SMALL)
    layer = StockMtp("glm4_moe", **SMALL).add_to(tmp_path / "released")
    own = {"model": str(tmp_path / "released"), "num_speculative_tokens_per_batch_size": [(1, 3, 2), (4, 16, 0)]}
    with engine(tmp_path / "trained", speculative_config=MTP | own, async_scheduling=False, max_model_len=128) as llm:
        if not GPU:  # vLLM's runner for CPUs copies only drafts of the full length
            runner = worker_of(llm).model_runner
            runner._copy_draft_token_ids_to_cpu = lambda *step, **options: None
            runner._get_draft_token_ids_cpu = lambda: (runner._draft_token_ids.tolist(), runner.input_batch.req_ids)
        with drafting(llm) as drafts:
            samples = sample(llm, random_prompts([5] * 5, 8), [8, 8, 20, 20, 20])
        samples += sample(llm, random_prompts([120, 3], 8), [8, 20])
    assert gaps(model, samples).max() == 0 and min(len(text) for text, _ in drafts) > 5 + 7
    assert layer.agreement(model, SPEC, drafts).min() > 0.9


@pytest.mark.extended
@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next"])
def test_the_gap_is_0_under_asynchronous_scheduling(tmp_path, family):
    """That is vLLM's default on a GPU. Requests end and begin at different steps."""
    model = learner(tmp_path, ExecutionSpec(), family, **SMALL)
    StockMtp(family, **SMALL).add_to(tmp_path)
    prompts, limits = random_prompts([1, 9, 50, 58, 135], 8), {"max_num_seqs": 4, "max_num_batched_tokens": 512}
    with scheduling_ahead(), engine(tmp_path, speculative_config=dict(MTP), **limits) as llm, verification() as counts:
        assert worker_of(llm).model_runner.use_async_spec_decode
        samples = sample(llm, [*prompts, prompts[-1][:133]], [30, 7, 20, 12, 9, 9], 0.7)
    assert gaps(model, samples, 0.7).max() == 0 and 0 < counts["accepted"] < counts["drafted"]


@pytest.mark.extended
@pytest.mark.skipif(GPU, reason="needs two GPUs")
def test_two_ranks_draft_as_one_does(tmp_path):
    model = learner(tmp_path, SPEC, "deepseek_v3", **SMALL)
    StockMtp("deepseek_v3", **SMALL).add_to(tmp_path)
    prompts, runs = random_prompts([3, 9, 20, 31, 40, 62], 8), []
    for ranks in (2, 1):
        with engine(tmp_path, speculative_config=dict(MTP), tensor_parallel_size=ranks) as llm:
            scheduler = llm.llm_engine.engine_core.engine_core.scheduler
            with mock.patch.object(scheduler, "update_draft_token_ids", wraps=scheduler.update_draft_token_ids) as told:
                samples = sample(llm, prompts, 8, temperature=0)
            runs.append([call.args[0].draft_token_ids for call in told.call_args_list])
        assert gaps(model, samples).max() == 0
    assert runs[0] == runs[1] and len({tuple(draft) for step in runs[0] for draft in step}) > 3


def arguments(folder, family="glm4_moe", spec=SPEC, **own):
    from vllm import EngineArgs

    learner(folder, spec, family)
    StockMtp(family).add_to(folder)
    common = {"quantization": record.METHOD, "skip_tokenizer_init": True, "max_model_len": 512}
    return EngineArgs(str(folder), speculative_config=MTP | own, **common)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spec": SPEC.replace(alignment="experts")}, "method=mtp needs strict"),
        ({"draft_sample_method": "probabilistic"}, "draft_sample_method=probabilistic is not supported"),
        ({"max_model_len": 64}, "max_model_len=64 is not supported"),
    ],
)
def test_settings_that_our_draft_model_would_not_follow_are_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        arguments(tmp_path, **settings).create_engine_config()


@pytest.mark.extended
def test_drafts_whose_length_depends_on_the_batch_keep_the_graphs(tmp_path):
    from vllm.config import CUDAGraphMode

    config = arguments(tmp_path, num_speculative_tokens_per_batch_size=[(1, 3, 2)]).create_engine_config()
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY  # which the CPU platform has unset
    config._maybe_override_dynamic_sd_cudagraph_mode()
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_DECODE_ONLY
