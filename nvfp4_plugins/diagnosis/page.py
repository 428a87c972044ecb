"""Renders a report as one self-contained HTML page. All text is escaped, and the page loads and runs nothing."""

from html import escape

from .plots import line_plot, tail_plot
from .tables import Table, headline, tables, verdict
from .verdict import Report

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: white; max-width: 72rem; margin: 2rem auto;
  padding: 0 1rem; }
h2 { margin: 2rem 0 0.3rem; font-size: 1.15rem; }
.finding { border-left: 4px solid #d55e00; background: #fdf3ec; padding: 0.6rem 1rem; }
.clean { border-color: #009e73; background: #ecf8f3; }
.note { color: #555; margin: 0.2rem 0; overflow-wrap: anywhere; }
.wide { overflow-x: auto; }
svg { max-width: 100%; height: auto; vertical-align: top; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25rem 0.7rem; border-bottom: 1px solid #ddd; text-align: right; vertical-align: top;
  white-space: pre-wrap; }
th:first-child, td:first-child { text-align: left; }
"""
_LINES = {
    "expert input, own routes": ("own_routes", "input"),
    "expert output, own routes": ("own_routes", "output"),
    "FC1, routes fixed": ("fixed_routes", "fc1"),
    "FC2, routes fixed": ("fixed_routes", "fc2"),
    "expert output, equal inputs": ("equal_inputs", "output"),
}


def html_table(table: Table) -> str:
    """Renders a table with its title and caption, escaping all text."""
    rows = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(table.rows)], table.rows)
    )
    heading = f'<h2>{escape(table.title)}</h2><p class="note">{escape(table.caption)}</p>'
    return f'{heading}<div class="wide"><table>{rows}</table></div>'


def document(title: str, body: list[str]) -> str:
    """Wraps `body` in a styled page that may load no resources. `body` must already be escaped HTML."""
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>\n" + "\n".join(body) + "\n</body></html>\n"
    )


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
