"""verl's whole `main_ppo`, with Megatron and vLLM.

On a GPU the model has two layers at Qwen3-30B-A3B's widths. To save memory there, it has half of that model's experts,
and the job has no reference policy and no checkpoint.
"""

import runpy

import megatron_setup
import pytest
import torch
from exports import export, loaded, tensors_in
from helpers import DEVICE, GPU, ROOT
from runs import ACTOR, ENGINE, IN_ONE_PROCESS, MODEL, ROLLOUT, train
from samplers import sync_checksum
from tiny import QWEN3_30B_WIDTHS, tiny_model
from transformers import AutoModelForCausalLM

from nvfp4_plugins import record

STEPS = 10 if GPU else 3
ON_GPU = [f"{ACTOR}.optim.lr=3e-6", "data.max_response_length=96", f"{ENGINE}.kv_cache_memory_bytes={1 << 30}"]
ON_CPU = [f"{ACTOR}.use_kl_loss=True", f"{ROLLOUT}.top_p=0.95", f"trainer.save_freq={STEPS}", IN_ONE_PROCESS]
RECOMPUTE = [
    f"++{ACTOR}.megatron.override_transformer_config.recompute_{setting}"
    for setting in ("granularity=full", "method=uniform", "num_layers=1")
]


@pytest.mark.extended
def test_strict_training_with_a_reference_and_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", megatron_setup.STAND_INS)
    if GPU:
        monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    task = runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")
    # The vocabulary is padded beyond the tokenizer's.
    sizes = {**QWEN3_30B_WIDTHS, "num_experts": 64, "vocab_size": 4096} if GPU else {"num_experts": 8, "vocab_size": 32}
    tiny_model(device=DEVICE, **sizes).save_pretrained(tmp_path / "model")
    task["write_tokenizer"](tmp_path / "model")
    torch.cuda.empty_cache()
    settings = [
        f"{MODEL}.path={tmp_path}/model",
        "model_engine=megatron",
        *megatron_setup.WITHOUT_TE,
        *RECOMPUTE,
        f"{MODEL}.use_fused_kernels=True",
        f"{ROLLOUT}.temperature=0.7",
        "--nvfp4=on_gap=warn",  # which compares every token
        f"trainer.total_training_steps={STEPS}",
    ]
    run = train(tmp_path, *settings, *(ON_GPU if GPU else ON_CPU))
    run.assert_trained(STEPS)
    for name in ("nvfp4/logprob_gap_max", "nvfp4/compared_tokens", "timing_s/update_actor"):
        print(name, run.series(name))
    assert run.series("nvfp4/logprob_gap_max") == [0] * STEPS and "alignment strict" in run.output
    assert set(run.series("nvfp4/ratio_passes")) == {1}
    # The first update has a ratio of 1, and the second one's follows the step that the first one took.
    assert set(run.series("nvfp4/clipped_first_update")) == {0} and all(run.series("actor/ppo_kl"))
    if GPU:
        return
    assert "reference rank 0 runs spec" in run.log
    saved = tmp_path / f"checkpoints/global_step_{STEPS}"
    before, after = map(AutoModelForCausalLM.from_pretrained, (tmp_path / "model", saved / "actor/model/huggingface"))
    assert record.recorded_spec(after.config).alignment == "strict"
    holder = loaded(after, tensors_in(export(saved, tmp_path / "out")))
    assert holder.holds(after) and not holder.holds(before)
    assert sync_checksum(after) == run.series("nvfp4/sync_checksum")[-1]
