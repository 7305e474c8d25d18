"""Aligned columns of text."""

from collections.abc import Iterable, Sequence


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], alignments: str) -> str:
    """`alignments` has a `<` or a `>` for each column. No cell is cut, so names can be copied."""
    # It is slow to import, and commands import this file when they start.
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for title, side in zip(header, alignments, strict=True):
        table.add_column(title, justify="left" if side == "<" else "right")
    for row in rows:
        table.add_row(*row)
    console = Console(width=10**6, markup=False, emoji=False, color_system=None)
    with console.capture() as text:
        console.print(table)
    return "\n".join(line.rstrip() for line in text.get().splitlines())
