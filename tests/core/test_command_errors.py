"""Bad input gets one line and status 2, and no command overwrites its input."""

import os
import re
import shutil

import pytest
import torch
from exports import change_config, change_tensors
from tiny import byte_tokenizer, tiny_model

from nvfp4_plugins import cli
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.models.loading import load_model

DIAGNOSE = "diagnose model --sampler=transformers --sequences=2 --tokens=2 --no-control"
PLAN = "plan model --gpus=1xH100 --batch=4 --horizon=64 --prompt-length=8 --precision=nvfp4 --off-policy=0"
NORM, UP = "model.norm.weight", "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    tiny_model(vocab_size=258).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def model(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def refusal(capsys):
    def run(command):
        capsys.readouterr()
        try:
            status = cli.main(command.split())
        except SystemExit as stop:
            status = stop.code
        said = capsys.readouterr()
        *_, line = said.err.splitlines()
        assert status == 2 and line.startswith("nvfp4: error: ") and "usage:" not in said.err
        return line

    return run


def tensors(change):
    return lambda folder: change_tensors(folder, change)


def config(**entries):
    return lambda folder: change_config(folder, lambda settings: settings.update(entries))


def written(name, content):
    return lambda folder: (folder / name).write_text(content)


def index(content):
    return lambda folder: (folder / "model.safetensors").rename(folder / "a") and written(INDEX, content)(folder)


INDEX = "model.safetensors.index.json"
DAMAGE = {
    f"lacks {NORM}": tensors(lambda found: found.pop(NORM)),
    "lacks lm_head.weight": tensors(lambda found: found.pop("lm_head.weight")),
    "lacks up_proj of expert 5 in model.layers.1": tensors(lambda found: found.pop(UP)),
    f"{NORM} holds a NaN": tensors(lambda found: found[NORM][3:4].fill_(torch.nan)),
    "up_proj.* holds a NaN or an infinity": tensors(lambda found: found[UP][0].fill_(torch.inf)),
    "but config.json says": config(vocab_size=300),
    "is malformed|cannot build": config(num_attention_heads=0),
    "cannot build a language model|malformed": config(hidden_act="none"),
    "is truncated": lambda folder: os.truncate(folder / "model.safetensors", 9999),
    "git lfs pull": written("model.safetensors", "version https://git-lfs.github.com/spec/v1\nsize 12345\n"),
    "has neither": lambda folder: (folder / "model.safetensors").unlink(),
    "weight_map is empty or of the wrong type": index('{"weight_map": []}'),
    "7 is missing": index('{"weight_map": {"a": 7}}'),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_never_diagnosed_or_exported(model, refusal, message):
    DAMAGE[message](model)
    assert re.search(message, refusal(DIAGNOSE)) and re.search(message, refusal("export model out"))


def saved_as(encoding):
    return lambda path: path.write_text(path.read_text(), encoding=encoding)


@pytest.mark.parametrize("command", [DIAGNOSE, PLAN, "export model out", "dequantize model out"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (saved_as("utf-8-sig"), "without a byte order mark"),
        (saved_as("utf-16"), "in UTF-8"),
        (lambda path: path.write_text('{"a": 1,\n"b" 2}'), "line 2 column 5"),
        (lambda path: path.unlink(), "has no config.json: give a Hugging Face folder"),
    ],
)
def test_a_config_that_cannot_be_read_gets_its_remedy(model, refusal, command, change, words):
    change(model / "config.json")
    assert words in refusal(command)


@pytest.mark.parametrize("command", [DIAGNOSE, PLAN, "export model out", "dequantize model out"])
def test_a_wrong_model_argument_gets_its_remedy(model, refusal, command):
    assert refusal(command.replace("model", "./runs/modle")).endswith("there is no such folder: check the path")
    if command != PLAN:  # a plan needs only the config
        assert "is a file: give the checkpoint's folder" in refusal(command.replace("model", "model/config.json"))
    assert cli.main(["export", "model", "policy"]) == 0
    assert refusal(command.replace("model", "policy")).endswith("give the one that it was made from")


def test_the_samplers_own_checkpoint_is_checked_too(model, refusal):
    change_tensors(other := shutil.copytree(model, model.with_name("other")), lambda found: found.pop(NORM))
    assert f"other: the checkpoint lacks {NORM}" in refusal(f"{DIAGNOSE} --sampler-model=other")
    with pytest.raises(SettingError, match=f"lacks {NORM}"):
        load_model(str(other))
    config(num_hidden_layers=1)(other)
    assert "num_hidden_layers=1, not 2" in refusal(f"{DIAGNOSE} --sampler-model=other")


def test_a_damaged_tokenizer_and_an_overflow(model, refusal):
    change_tensors(model, lambda found: found[NORM].fill_(3e38))
    assert "activations overflow" in refusal(DIAGNOSE)
    (model / "tokenizer.json").write_text("{}")
    assert "cannot read the tokenizer" in refusal(DIAGNOSE)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"{DIAGNOSE} --engine nope=1", "with nope"),
        (f"{DIAGNOSE} --engine a=2024-13-45", "--engine a: not valid YAML"),
        (f"{DIAGNOSE} --tokens=0", "not between 1 and 4096 (see `nvfp4 diagnose --help`)"),
        (f"{DIAGNOSE} --json=/dev/full", "No space left"),
        (f"{PLAN} --html=/dev/full", "No space left"),
        (f"{PLAN} --html={'a' * 300}", "cannot write"),
        (f"{PLAN} --nvfp4 spec=~nobody-here/a.yaml", "No such file"),
        (f"export {'a' * 300} out", "no such folder"),
        ("expor", "invalid choice"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_options(model, refusal, command, words):
    assert words in refusal(command)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((f"{DIAGNOSE} --json", f"model/{name}") for name in ("config.json", "model.safetensors", "tokenizer.json")),
        (f"{DIAGNOSE} --sampler-model=other --html", "other/config.json"),
        (f"{DIAGNOSE} --prompts=mine --html", "mine"),
        (f"{DIAGNOSE} --sampler-nvfp4 spec=mine --json", "mine"),
        (f"{DIAGNOSE} --json=mine --html", "mine"),
        (f"{PLAN} --html", "model/config.json"),
        (f"{PLAN} --report=mine --html", "mine"),
        (f"{PLAN} --nvfp4 spec=mine --html", "mine"),
    ],
    ids=lambda value: value[-24:],
)
def test_no_output_replaces_an_input(model, refusal, command, name, link):
    shutil.copytree(model, "other")
    (model.parent / "mine").write_text("preset: miles")
    before = (model.parent / name).read_bytes()
    if link:
        link(name, "link")
    assert "would overwrite" in refusal(f"{command}={'link' if link else name}")
    assert (model.parent / name).read_bytes() == before


def test_a_report_beside_the_model_can_be_written_again(model):
    assert [cli.main([*PLAN.split(), "--html=model/plan.html"]) for _ in range(2)] == [0, 0]


def test_ctrl_c_is_no_traceback(monkeypatch, capsys):
    def interrupted(arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(cli, "_patch", interrupted)
    assert cli.main(["patch", "status"]) == 130 and capsys.readouterr().err == "nvfp4: interrupted\n"
