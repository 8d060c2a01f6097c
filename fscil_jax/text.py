"""Keeping users' names as plain text, wherever they are written."""

import re
from collections.abc import Sequence
from typing import Any

# Control codes, line separators, marks that reorder text, and bytes that are not UTF-8.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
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
    """A file name can hold a terminal's escape codes. Any script's spaces and joiners stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], name)


def printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


def for_spreadsheet(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)


def for_latex(text: str) -> str:
    return printable(text).translate(_LATEX)


def for_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(text))


def latex_engine(source: str) -> str:
    note = "% These names need XeLaTeX or LuaLaTeX, and a font that has their letters.\n"
    return "" if source.isascii() else note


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
