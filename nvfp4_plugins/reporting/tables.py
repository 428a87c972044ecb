"""Tables of formatted cells, and their form in a terminal."""

import textwrap
from typing import NamedTuple


class Table(NamedTuple):
    """A titled table of formatted cells."""

    title: str
    caption: str
    rows: list[list[str]]
    """The cells, with the header as the first row."""


def text_table(table: Table) -> list[str]:
    """Formats a table as lines of aligned columns. A cell may span several lines."""
    lines = ["", table.title, *textwrap.wrap(table.caption, 110), ""]
    widths = [max(len(line) for cell in column for line in cell.split("\n")) for column in zip(*table.rows)]
    for row in table.rows:
        cells = [cell.split("\n") for cell in row]
        for depth in range(max(map(len, cells))):
            texts = [cell[depth] if depth < len(cell) else "" for cell in cells]
            padded = [texts[0].ljust(widths[0]), *map(str.rjust, texts[1:], widths[1:])]
            lines.append("  " + "  ".join(padded).rstrip())
    return lines
