"""Keeping users' names as plain text, wherever they are written."""

from collections.abc import Sequence
from typing import Any

_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "#$%&_{}"}
    | {c: f"{{{c}}}" for c in "[]*-`"}  # They could continue a row's `\\`, or form a ligature.
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def printable(name: str) -> str:
    """A file name can hold a terminal's escape codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def for_spreadsheet(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)


def for_latex(text: str) -> str:
    return printable(text).translate(_LATEX)


def for_matplotlib(text: str) -> str:
    return printable(text).replace("$", r"\$")


def shown(cell: Any) -> str:
    return (
        "-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else printable(str(cell))
    )


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [list(map(shown, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)
