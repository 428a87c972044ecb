"""Tables of formatted cells, and their form in a terminal."""

import io
import textwrap
from typing import NamedTuple

import rich.table
from rich.console import Console
from rich.text import Text


class Table(NamedTuple):
    """A titled table of formatted cells."""

    title: str
    caption: str
    rows: list[list[str]]
    """The cells, with the header as the first row."""


def text_table(table: Table) -> list[str]:
    """Formats a table as lines of aligned columns. A cell may span several lines."""
    numbers = (rich.table.Column(justify="right") for _ in table.rows[0][1:])
    grid = rich.table.Table("", *numbers, box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in table.rows:
        grid.add_row(*map(Text, row))  # Rich would read markup in a plain string
    # The lines are the same in any terminal, and no cell is folded or cut.
    Console(file=(text := io.StringIO()), width=1 << 16, height=1, color_system=None, force_jupyter=False).print(grid)
    return ["", table.title, *textwrap.wrap(table.caption, 110), "", *map(str.rstrip, text.getvalue().splitlines())]
