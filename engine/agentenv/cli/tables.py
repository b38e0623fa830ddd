"""Prints human-readable tables."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentenv.utils.text import escape_controls

_NON_TERMINAL_WIDTH = 400


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table to stdout. Control characters are escaped, and None is shown as `-`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else escape_controls(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _NON_TERMINAL_WIDTH
    console.print(table)
