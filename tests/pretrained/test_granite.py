"""Real weights, from the hub's cache. `ci/test.sh pretrained` downloads them."""

import pytest
import torch
from engines import engine
from pretrained import GRANITE, folder
from transformers import AutoModelForCausalLM, AutoTokenizer

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.cli import main

QUESTIONS = {"What is the capital of France?": "Paris", "What is 12 + 30?": "42"}


@pytest.fixture(scope="module")
def granite():
    return folder(GRANITE)


def chats(tokenizer):
    system = {"role": "system", "content": "Answer in a few words."}
    conversations = [[system, {"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(conversations, add_generation_prompt=True, tokenize=False)


def assert_sensible(answers):
    print(answers)
    assert all(word in answer for word, answer in zip(QUESTIONS.values(), answers, strict=True))


def test_answers_through_convert(granite):
    tokenizer = AutoTokenizer.from_pretrained(granite, padding_side="left")
    model = convert(AutoModelForCausalLM.from_pretrained(granite, dtype=torch.bfloat16), ExecutionSpec())
    batch = tokenizer(chats(tokenizer), padding=True, return_tensors="pt")
    output = model.generate(**batch, max_new_tokens=16, do_sample=False)
    assert_sensible(tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True))


def test_answers_through_vllms_own_model(granite):
    from vllm import SamplingParams

    with engine(granite, ExecutionSpec(alignment="experts"), skip_tokenizer_init=False) as llm:
        outputs = llm.generate(chats(llm.get_tokenizer()), SamplingParams(temperature=0, max_tokens=16))
    assert_sensible([output.outputs[0].text for output in outputs])


def test_diagnose_finds_no_gap_under_strict(granite, capsys):
    assert (
        main(["diagnose", granite, "--sampler=vllm", "--sequences=4", "--tokens=8", "--no-control", "--max-gap=0"]) == 0
    )
    print(said := capsys.readouterr().out)
    assert "Alignment: strict" in said and "Clean." in said
