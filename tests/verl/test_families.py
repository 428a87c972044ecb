"""Whole verl runs on the families that the quickstart's model does not stand for."""

import json
import runpy

import moonshot
import pytest
import transformers
from helpers import ROOT
from mtp_layers import StockMtp
from runs import IN_ONE_PROCESS, MODEL, ROLLOUT, train
from tiny import DEEPSEEK_CODE, tiny_model


@pytest.mark.extended
@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite", "deepseek_v3", "gpt_oss"])
def test_a_family_trains_with_no_gap(tmp_path, monkeypatch, family):
    """DeepSeek-V3 has Kimi-K2's form: remote code for its tokenizer, and for its model, where the files are missing."""
    changes = {"gpt_oss": {"sliding_window": 2}, "deepseek_v3": {"auto_map": DEEPSEEK_CODE}}.get(family, {})
    tiny_model(family, vocab_size=32, **changes).save_pretrained(tmp_path / family)
    if family == "deepseek_v3":
        monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
        config = moonshot.write_tokenizer(tmp_path / family) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "kimi_k2"}))
    else:
        task = runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")
        task["TOKENS"].extend(["<|observation|>", "<|user|>", "<"])  # verl looks for these
        task["write_tokenizer"](tmp_path / family)
    settings = f"{MODEL}.path={tmp_path / family}", IN_ONE_PROCESS, "trainer.total_training_steps=3"
    # verl's default, which is not installed and which strict does not need.
    flash = f"+{MODEL}.override_config.attn_implementation=flash_attention_2"
    run = train(tmp_path, *settings, flash, f"{MODEL}.trust_remote_code=True", "--nvfp4", "on_gap=warn")
    run.assert_trained(3)
    assert run.series("nvfp4/logprob_gap_max") == [0] * 3 and "alignment strict" in run.log
    assert run.series("prompt_length/min") == [4] * 3  # 3 where transformers converts Kimi-K2's tokenizer


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
def test_a_family_with_delta_nets_trains_with_no_gap(tmp_path, family):
    model, folder = tiny_model(family, vocab_size=32), tmp_path / family
    model.save_pretrained(folder)
    task = runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")
    task["TOKENS"].extend(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    task["write_tokenizer"](folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # Prompts of 62 tokens, so that the responses cross into the next chunk.
    text = "(m.content if m.content is string else m.content[0].text)"
    tokenizer.chat_template = "{% for m in messages %}?{{ " + text + " * 61 }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    if family == "qwen3_5_moe":  # as published: with a processor, verl gives the learner multimodal RoPE's positions
        parts = transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen3VLVideoProcessor()
        transformers.Qwen3VLProcessor(*parts, chat_template=tokenizer.chat_template).save_pretrained(folder)
    lengths = "data.max_prompt_length=64", "data.max_response_length=8", f"{ROLLOUT}.n=4"
    settings = f"{MODEL}.path={folder}", IN_ONE_PROCESS, "trainer.total_training_steps=3"
    run = train(tmp_path, *settings, *lengths, "--nvfp4", "on_gap=warn")
    run.assert_trained(3, sequences=64)
    assert run.series("nvfp4/logprob_gap_max") == [0] * 3 and "alignment strict" in run.log
    assert run.series("prompt_length/min") == [62] * 3 and min(run.series("response_length/mean")) > 4
    assert "Failed to create processor" not in run.log


@pytest.mark.extended
def test_verls_own_settings_draft_with_the_checkpoints_mtp_layer(tmp_path):
    tiny_model("glm4_moe", vocab_size=32).save_pretrained(folder := tmp_path / "glm")
    StockMtp("glm4_moe", vocab_size=32).add_to(folder)
    task = runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")
    task["TOKENS"].extend(["<|observation|>", "<|user|>", "<"])
    task["write_tokenizer"](folder)
    drafts = (f"{MODEL}.mtp.{own}" for own in ("enable=True", "enable_rollout=True", "num_speculative_tokens=2"))
    run = train(tmp_path, f"{MODEL}.path={folder}", *drafts, IN_ONE_PROCESS, "trainer.total_training_steps=3")
    run.assert_trained(3, share=0.5)
    assert run.series("nvfp4/logprob_gap_max") == [0] * 3 and "alignment strict" in run.log
    assert f"the MTP layer drafts with its weights from {folder}" in run.log and "now drafts" not in run.log
