"""Whole verl runs on the families that the quickstart's model does not stand for."""

import runpy

import pytest
from helpers import ROOT
from runs import IN_ONE_PROCESS, MODEL, train
from tiny import tiny_model


@pytest.mark.extended
@pytest.mark.parametrize("family", ["glm4_moe", "olmoe"])
def test_a_family_trains_with_no_gap(tmp_path, family):
    tiny_model(family, vocab_size=32).save_pretrained(tmp_path / family)
    task = runpy.run_path(ROOT / "recipes/quickstart/echo_task.py")
    task["TOKENS"].extend(["<|observation|>", "<|user|>"])  # verl looks for these in GLM's tokenizer
    task["write_tokenizer"](tmp_path / family)
    settings = f"{MODEL}.path={tmp_path / family}", IN_ONE_PROCESS, "trainer.total_training_steps=3"
    # verl's default, which is not installed and which strict does not need.
    flash = f"+{MODEL}.override_config.attn_implementation=flash_attention_2"
    run = train(tmp_path, *settings, flash, "--nvfp4", "on_gap=warn")
    run.assert_trained(3)
    assert run.series("nvfp4/logprob_gap_max") == [0] * 3 and "alignment strict" in run.log
