"""Real verl with real vLLM, colocated, with CUDA graphs and level-2 sleep. Each test takes minutes."""

import runpy

import torch
from helpers import DEVICE, ROOT
from runs import ACTOR, ENGINE, MODEL, ROLLOUT, UNCOMPILED, train
from tiny import QWEN3_30B_WIDTHS, tiny_model

TASK = runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")
EVERY_TOKEN = "--nvfp4", "on_gap=warn"


def wide(folder, vocabulary=4096):
    """Two layers at Qwen3-30B-A3B's widths. By default the vocabulary is padded beyond the tokenizer's."""
    tiny_model(device=DEVICE, **QWEN3_30B_WIDTHS, vocab_size=vocabulary).save_pretrained(folder / "wide")
    TASK["write_tokenizer"](folder / "wide")
    torch.cuda.empty_cache()
    cache = f"{ENGINE}.kv_cache_memory_bytes={1 << 30}"
    return f"{MODEL}.path={folder}/wide", f"{ACTOR}.optim.lr=3e-6", "data.max_response_length=96", cache


def report(run, passes=(1,)):
    """Every run here has two updates per rollout, and so with 4-bit activations the smooth ratio."""
    for name in ("nvfp4/logprob_gap_max", "nvfp4/compared_tokens", "nvfp4/sync_seconds", "critic/score/mean"):
        print(name, [round(value, 3) for value in run.series(name)])
    print("ratio passes, seconds", [round(value, 3) for value in run.series("nvfp4/ratio_pass_seconds")])
    assert set(run.series("nvfp4/ratio_passes")) == set(passes)


def test_strict_with_fsdp2(tmp_path):
    run = train(
        tmp_path, *wide(tmp_path), *EVERY_TOKEN, "--nvfp4=bf16_last_layers=0.5", "trainer.total_training_steps=5"
    )
    run.assert_trained(5)
    report(run)
    assert set(run.series("nvfp4/logprob_gap_max")) == {0}


def test_preset_fast_with_fsdp1_offload_a_reference_and_a_temperature(tmp_path):
    settings = f"{ACTOR}.strategy=fsdp", f"{ACTOR}.fsdp_config.param_offload=True", f"{ACTOR}.use_kl_loss=True"
    settings += f"{ROLLOUT}.temperature=0.7", "--nvfp4", "preset=fast"
    run = train(tmp_path, *wide(tmp_path), *settings, *EVERY_TOKEN, "trainer.total_training_steps=5")
    run.assert_trained(5)
    report(run, passes=())
    assert set(run.series("nvfp4/logprob_gap_max")) == {0}


def test_experts_alignment(tmp_path):
    # No padding: at this level only the sampler masks it, as in stock verl.
    settings = *wide(tmp_path, len(TASK["TOKENS"])), *UNCOMPILED
    run = train(tmp_path, *settings, "--nvfp4", "alignment=experts", "trainer.total_training_steps=5")
    run.assert_trained(5)
    report(run)
    assert min(run.series("nvfp4/logprob_gap_mean")) > 0 and max(run.series("nvfp4/logprob_gap_mean")) < 0.3
