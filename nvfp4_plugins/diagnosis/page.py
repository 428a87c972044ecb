"""Renders a report as one self-contained HTML page. All text is escaped, and the page loads and runs nothing."""

from html import escape

from ..reporting.page import document, html_table
from ..reporting.plots import line_plot, tail_plot
from ..reporting.tables import Table
from .tables import headline, tables, verdict
from .verdict import Report

_LINES = {
    "expert input, own routes": ("own_routes", "input"),
    "expert output, own routes": ("own_routes", "output"),
    "FC1, routes fixed": ("fixed_routes", "fc1"),
    "FC2, routes fixed": ("fixed_routes", "fc2"),
    "expert output, equal inputs": ("equal_inputs", "output"),
}


def as_html(report: Report) -> str:
    """Renders a diagnosis as a page with its verdict, plots and tables."""
    kind = "finding clean" if report["findings"][0]["cause"] == "clean" else "finding"
    names = {"run": "learner against sampler", "bf16_control": "BF16 control"}
    by_layer = {
        name: [(layer["layer"], layer[group][key]) for layer in report["layers"]]
        for name, (group, key) in _LINES.items()
        if report["layers"][0][group][key] is not None
    }
    body = [
        "<h1>Where learner and sampler part ways</h1>",
        *(f'<p class="note">{escape(line)}</p>' for line in headline(report)),
        "<h2>Verdict</h2>",
        *('<p class="{}"><b>{}</b> {}<br>{}</p>'.format(kind, *map(escape, parts)) for parts in verdict(report)),
        "<h2>The tail, and the drift by layer</h2>",
        tail_plot({names[name]: points for name, points in report["tails"].items()}),
        line_plot(by_layer, "layer", "relative L2 distance", log_x=False),
        *map(html_table, tables(report)),
    ]
    if worst := report["worst_tokens"]:
        rows = [[t["context"], t["token"], f"{t['learner']:.4f}", f"{t['sampler']:.4f}"] for t in worst]
        header = ["context", "token", "learner", "sampler"]
        body.append(html_table(Table("Largest gaps", "Each side's log-probability of the token.", [header, *rows])))
    return document("nvfp4 diagnose", body)
