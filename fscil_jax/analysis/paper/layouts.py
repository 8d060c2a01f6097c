"""A paper's table as text, Markdown, LaTeX and CSV."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fscil_jax.analysis.paper.grouping import Estimate
from fscil_jax.core import text


class Row(NamedTuple):
    """`runs` is None for published figures. A cell is a mean, and its interval's half-width."""

    name: str
    runs: int | None
    cells: Sequence[Estimate | None]


class _Style(NamedTuple):
    escape: Callable[[str], str]
    number: str
    bold: str
    interval: str


@dataclass(frozen=True, kw_only=True)
class PaperTable:
    """The best measured figure of each column is bold. Published ones take no part in that.

    Attributes:
        training: by row, the fields in which the rows were not trained alike.
    """

    columns: Sequence[str]
    rows: Sequence[Row]
    note: str
    training: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        cells = self._cells(_Style(text.printable, "{}", "*{}", " ± {}"))
        contested = sum(row.runs is not None for row in self.rows) > 1
        note = f"{self.note} * marks the best." if contested else self.note
        return f"{text.aligned(cells)}\n\n{text.printable(note)}"

    def to_markdown(self) -> str:
        """A table with the note below it."""
        head, *rows = self._cells(_Style(text.for_markdown, "{}", "**{}**", " ± {}"))
        return f"{text.as_markdown(head, rows)}\n{text.for_markdown(self.note)}\n"

    def to_latex(self) -> str:
        """A `tabular` that needs the package booktabs, with the note above it as a comment."""
        style = _Style(text.for_latex, "${}$", r"\mathbf{{{}}}", r"{{\scriptsize$\,\pm\,{}$}}")
        head, *rows = self._cells(style)
        measured = sum(row.runs is not None for row in self.rows)
        groups, sides = [[head], rows[:measured], rows[measured:]], "l" + "r" * (len(head) - 1)
        return f"% {text.printable(self.note)}\n{text.as_latex(groups, sides, booktabs=True)}"

    def to_csv(self) -> str:
        """Numbers in full, with each interval in a column of its own."""
        columns = [name + part for name in self.columns for part in ("", " interval")]
        rows = [
            [
                name,
                "measured" if runs else "published",
                runs,
                *(x for cell in cells for x in cell or (None, None)),
            ]
            for name, runs, cells in self.rows
        ]
        if self.training:
            columns.append("Training")
            rows = [[*cells, self.training.get(str(cells[0]))] for cells in rows]
        return text.as_csv([["Method", "Source", "Runs", *columns], *rows])

    def _cells(self, style: _Style) -> list[list[str]]:
        lines, best = (
            [["Method", "Runs", *self.columns]],
            list(map(self._best, range(len(self.columns)))),
        )
        for name, runs, cells in self.rows:
            label = name if runs else f"{name} (published)"
            lines.append([style.escape(label), str(runs or "-")])
            for cell, winning in zip(cells, best, strict=True):
                lines[-1].append(_shown(cell, style, winning if runs else None))
        return lines

    def _best(self, column: int) -> str | None:
        """As it is printed, so that figures that look equal are marked alike."""
        means = [cell[0] for row in self.rows if row.runs and (cell := row.cells[column])]
        if len(means) < 2 or self.columns[column] == "Gain":
            return None
        return f"{(min if self.columns[column] == 'Drop' else max)(means):.2f}"


def _shown(cell: Estimate | None, style: _Style, best: str | None) -> str:
    if cell is None:
        return "-"
    mean = f"{cell[0]:.2f}"
    shown = style.number.format(style.bold.format(mean) if mean == best else mean)
    return shown if cell[1] is None else shown + style.interval.format(f"{cell[1]:.2f}")
