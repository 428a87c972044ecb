"""An export harms no file, leaves no half checkpoint, and needs little memory."""

import multiprocessing
import os
import re
import resource
import signal
from pathlib import Path

import pytest
import torch
from exports import export, tensors_in
from helpers import GPU
from published import FP8, as_fp8, dequantize, publish
from tiny import tiny_model

from nvfp4_plugins.cli import main
from nvfp4_plugins.errors import SettingError
from nvfp4_plugins.export import destination

forks = pytest.mark.skipif(GPU, reason="CUDA does not survive a fork")


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(destination, "SHARD_BYTES", 50_000)
    tiny_model().save_pretrained(tmp_path / "in")
    return tmp_path / "in"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def in_a_child(function):
    """Returns its exit code."""

    def run():
        torch.set_num_threads(1)  # OpenMP's threads are gone
        function()

    (child := multiprocessing.get_context("fork").Process(target=run)).start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize(
    ("out", "message"),
    [
        *((name, "lies inside it") for name in ("in", "in/packed", "link", "link/a/b", "empty/../in")),
        *((name, "not an empty folder") for name in ("..", "notes.txt")),
        ("notes.txt/out", "cannot write"),
        (".", "current folder"),
    ],
)
def test_nothing_is_overwritten(tmp_path, checkpoint, monkeypatch, capsys, out, message):
    (tmp_path / "link").symlink_to(checkpoint)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    before = contents(tmp_path)
    assert main(["export", "../link", out if out[0] == "." else f"../{out}"]) == 2
    assert message in capsys.readouterr().err and contents(tmp_path) == before


@forks
@pytest.mark.parametrize("step", ["save_file", "_flush"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_export_leaves_no_checkpoint(tmp_path, checkpoint, number, step):
    """After the first shard, and when all is written."""

    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        original = getattr(destination, step)
        setattr(destination, step, lambda *arguments: (original(*arguments), signal.raise_signal(number)))
        export(checkpoint, tmp_path / "out")

    assert in_a_child(interrupted) and not (tmp_path / "out").exists()
    remains = list(tmp_path.glob("out*"))
    assert len(remains) == (number == signal.SIGKILL)
    assert all(any(left.iterdir()) and (left / "config.json").exists() == (step == "_flush") for left in remains)
    assert tensors_in(export(checkpoint, tmp_path / "out")) and list(tmp_path.glob("out*")) == [tmp_path / "out"]


def test_of_two_exports_to_one_place_the_first_to_finish_stays(tmp_path, checkpoint):
    with pytest.raises(SettingError, match="not empty"), destination.staged(tmp_path / "out") as slower:
        (slower / "config.json").touch()
        done = contents(export(checkpoint, tmp_path / "out"))
        assert slower.exists()
    assert contents(tmp_path / "out") == done and not slower.exists()


@forks
def test_a_write_that_fails_is_a_clear_error(tmp_path, checkpoint, capsys):
    """A limit on the size of files stands in for a full disk."""

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        assert main(["export", str(checkpoint), str(tmp_path / "out")]) == 2
        assert re.search(r"cannot write .*out: .*File too large.*Nothing was kept", capsys.readouterr().err)

    assert in_a_child(limited) == 0 and os.listdir(tmp_path) == ["in"]


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@forks
@pytest.mark.parametrize("form", ["plugin", "modelopt --sequences=2 --tokens=2"])
def test_memory_stays_far_below_the_size_of_the_export(tmp_path, checkpoint, monkeypatch, form):
    """All layers but three stay BF16, which is quick, and makes the output as large as the input."""
    monkeypatch.setattr(destination, "SHARD_BYTES", 4 << 20)
    sizes = {"num_hidden_layers": 48, "hidden_size": 256, "moe_intermediate_size": 512, "num_experts": 4}
    tiny_model(**sizes).save_pretrained(tmp_path / "large")
    options = "--nvfp4=bf16_last_layers=0.95", *f"--format={form}".split()

    def measured():
        export(checkpoint, tmp_path / "warm", *options)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        written = sum(path.stat().st_size for path in export(tmp_path / "large", tmp_path / "out", *options).iterdir())
        assert resident("VmHWM") - before < written / 3

    assert in_a_child(measured) == 0


@forks
def test_dequantize_spares_its_input_and_runs_again_after_a_kill(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(destination, "SHARD_BYTES", 50_000)
    before = contents(checkpoint := publish(tmp_path / "in", FP8, as_fp8))

    def killed():
        original = destination.save_file
        destination.save_file = lambda *arguments: (original(*arguments), signal.raise_signal(signal.SIGKILL))
        dequantize(checkpoint, tmp_path / "out")

    assert in_a_child(killed) == -signal.SIGKILL and not list(tmp_path.glob("out*/config.json"))
    done = contents(dequantize(checkpoint, tmp_path / "out"))
    assert list(tmp_path.glob("out*")) == [tmp_path / "out"]
    for out in (checkpoint, checkpoint / "bf16", tmp_path / "out"):
        assert main(["dequantize", str(checkpoint), str(out)]) == 2
    assert contents(checkpoint) == before and contents(tmp_path / "out") == done


@forks
def test_dequantize_needs_far_less_memory_than_it_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(destination, "SHARD_BYTES", 2 << 20)
    small = publish(tmp_path / "small", FP8, as_fp8)
    large = publish(tmp_path / "large", FP8, as_fp8, num_hidden_layers=12, hidden_size=256, moe_intermediate_size=512)

    def measured():
        dequantize(small, tmp_path / "warm")
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        written = sum(path.stat().st_size for path in dequantize(large, tmp_path / "out").iterdir())
        assert resident("VmHWM") - before < written / 3

    assert in_a_child(measured) == 0
