"""The tables and plots that the commands share."""

import math
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from nvfp4_plugins.cli import main
from nvfp4_plugins.reporting.plots import line_plot, tail_plot
from nvfp4_plugins.reporting.tables import Table, text_table

MARKUP = r"[bold]$\frac{$ <b>&amp; :smile: [/]"


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_a_table_aligns_cells_of_several_lines_in_any_terminal(monkeypatch):
    for name, value in {"COLUMNS": "8", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    rows = [["", "mean", "max"], ["  a run", "0.5\n[0.25, 1]", "2"], ["語", "0", "x" * 200]]
    assert text_table(Table("Title", "Caption.", rows)) == [
        *("", "Title", "Caption.", ""),
        "                mean  " + "max".rjust(200),
        "    a run        0.5  " + "2".rjust(200),
        "           [0.25, 1]",
        "  語               0  " + "x" * 200,
    ]


def test_text_stays_text_whatever_the_users_own_settings():
    assert text_table(Table("", "", [[MARKUP, MARKUP]]))[-1] == f"  {MARKUP}  {MARKUP}"
    with matplotlib.rc_context({"text.usetex": True}):
        svg = line_plot({MARKUP: [(1, 0.01), (100, 1)]}, MARKUP, MARKUP, log_x=True)
    assert [text for text in texts(svg) if text != MARKUP] == ["1", "10", "100", "0.01", "0.1", "1"]
    assert texts(svg).count(MARKUP) == 3
    assert svg == line_plot({MARKUP: [(1, 0.01), (100, 1)]}, MARKUP, MARKUP, log_x=True)


@pytest.mark.filterwarnings("error")
def test_only_a_series_of_zeros_is_called_so():
    series = {"clean": [(0, 0.0), (1, 0.0)], "diverged": [(0, math.nan), (1, math.inf)]}
    assert texts(line_plot(series, "x", "y", log_x=False))[-2:] == ["clean: 0 throughout", "diverged"]
    assert texts(tail_plot({"clean": []}))[-1] == "clean: 0 throughout"


@pytest.mark.parametrize("command", ["diagnose --sampler=transformers", "plan --gpus=8xH100"])
def test_a_page_without_matplotlib_is_refused_before_the_work(command, tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_moe"}')
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main([*command.split(), str(tmp_path), f"--html={tmp_path}/page.html"]) == 2
    assert capsys.readouterr() == ("", "nvfp4: error: --html needs Matplotlib for its plots: pip install matplotlib\n")


def test_the_command_that_starts_training_imports_neither_library():
    program = "import sys, nvfp4_plugins.cli; print({'matplotlib', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
