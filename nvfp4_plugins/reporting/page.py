"""The parts of a self-contained HTML page, which loads and runs nothing."""

from html import escape

from .tables import Table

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
