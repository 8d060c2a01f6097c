"""Text and tables, in which users' names stay plain text wherever they are written."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from string import Template
from typing import Any

from tabulate import tabulate

TICK = "\N{CHECK MARK}"

# Control codes, line separators, marks that reorder text, and bytes that are not UTF-8.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma "
    "sigma tau upsilon phi chi psi omega"
)
# Symbols that names of methods and columns often have, and pdfLaTeX does not read as they are.
_SYMBOLS = {"±": "pm", "†": "dagger", "‡": "ddagger", TICK: "checkmark", "Δ": "Delta"} | {
    chr(code): name for code, name in enumerate(_GREEK.split(), start=0x3B1) if name != "-"
}
_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "#$%&_{}"}
    | {c: f"{{{c}}}" for c in "[]*-`"}  # They could continue a row's `\\`, or form a ligature.
    | {symbol: f"\\ensuremath{{\\{name}}}" for symbol, name in _SYMBOLS.items()}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
# The stand-ins let it compile without graphicx or amssymb.
_FITTED = Template(r"""\begingroup
\providecommand{\resizebox}[3]{#3}\providecommand{\checkmark}{\surd}%
\noindent\begin{minipage}{\linewidth}
\centering\small\setlength{\tabcolsep}{4pt}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
\begin{tabular}{$sides}
$rows
\end{tabular}}
\par\smallskip\raggedright\footnotesize $note
\end{minipage}\endgroup
""")


def printable(name: str) -> str:
    """A file name can hold a terminal's escape codes. Any script's spaces and joiners stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], name)


def printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


def for_spreadsheet(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return printable(f"'{cell}" if is_formula else cell)


def for_latex(text: str) -> str:
    return printable(text).translate(_LATEX)


def for_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(text))


def for_matplotlib(text: str) -> str:
    return printable(text).replace("$", r"\$")


def shown(cell: Any) -> str:
    return (
        "-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else printable(str(cell))
    )


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [list(map(shown, row)) for row in rows]
    return tabulate(cells, tablefmt="plain", stralign="right", disable_numparse=True)


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Numbers in full."""
    csv.writer(out := io.StringIO(), lineterminator="\n").writerows(
        [for_spreadsheet(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return out.getvalue()


def as_markdown(head: Sequence[str], rows: Sequence[Sequence[str]], side: str = "right") -> str:
    """Of cells that are already Markdown. All columns but the first are set to that side."""
    sides = "left", *[side] * (len(head) - 1)
    return tabulate(rows, head, "pipe", colalign=sides, disable_numparse=True) + "\n"


def as_latex(
    groups: Sequence[Sequence[Sequence[str]]], sides: str, note: str, *, booktabs: bool
) -> str:
    """Cells that are already LaTeX, with a rule between the groups of rows and a note below."""
    top, middle, bottom = (
        (r"\toprule", r"\midrule", r"\bottomrule") if booktabs else [r"\hline"] * 3
    )
    blocks = ("".join(" & ".join(row) + " \\\\\n" for row in rows) for rows in groups if rows)
    body = f"{middle}\n".join(blocks)
    table = _FITTED.substitute(sides=sides, rows=f"{top}\n{body}{bottom}", note=for_latex(note))
    engine = "% These names need XeLaTeX or LuaLaTeX, and a font that has their letters.\n"
    return table if table.isascii() else engine + table
