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

    @property
    def numbers(self) -> list[float | None]:
        return [number for cell in self.cells for number in cell or (None, None)]


class _Style(NamedTuple):
    escape: Callable[[str], str]
    number: str
    bold: str
    interval: str


@dataclass(frozen=True, kw_only=True)
class PaperTable:
    """The table that `table` returns. Printing it gives aligned text.

    The best measured figure of each column is bold. Published ones take no part in that.

    Attributes:
        columns: The headings of the figures.
        rows: Each has a `name`, a number of `runs`, which is None if the row is a published one,
            and `cells`. A cell is None, or a mean and the half-width of its interval.
        caption: What the columns hold.
        meaning: Sentences on how the figures were found.
        caveats: Sentences on how the rows differ in their training or data.
        training: For each field in which the rows were not trained alike, each row's value.
    """

    columns: Sequence[str]
    rows: Sequence[Row]
    caption: str = ""
    meaning: Sequence[str] = ()
    caveats: Sequence[str] = ()
    training: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @property
    def footnotes(self) -> list[str]:
        """The sentences that belong below the table."""
        return [*self.meaning, *self.caveats]

    @property
    def note(self) -> str:
        """The caption and the footnotes, as one paragraph."""
        return " ".join([self.caption, *self.footnotes])

    def __str__(self) -> str:
        cells = self._cells(_Style(text.printable, "{}", "*{}", " ± {}"))
        contested = sum(row.runs is not None for row in self.rows) > 1
        note = f"{self.note} * marks the best." if contested else self.note
        return f"{text.aligned(cells)}\n\n{text.printable(note)}"

    def to_markdown(self) -> str:
        """Give a Markdown table, with the note below it."""
        head, *rows = self._cells(_Style(text.for_markdown, "{}", "**{}**", " ± {}"))
        return f"{text.as_markdown(head, rows)}\n{text.for_markdown(self.note)}\n"

    def to_latex(self) -> str:
        """Give a `tabular` that needs the package booktabs, with the note as a comment."""
        style = _Style(text.for_latex, "${}$", r"\mathbf{{{}}}", r"{{\scriptsize$\,\pm\,{}$}}")
        head, *rows = self._cells(style)
        measured = sum(row.runs is not None for row in self.rows)
        groups, sides = [[head], rows[:measured], rows[measured:]], "l" + "r" * (len(head) - 1)
        return f"% {text.printable(self.note)}\n{text.as_latex(groups, sides, booktabs=True)}"

    def to_csv(self) -> str:
        """Give CSV text with the numbers in full, and each interval in a column of its own."""
        columns = [name + part for name in self.columns for part in ("", " interval")]
        rows: list[list[object]] = [["Method", "Source", "Runs", *columns]]
        for row in self.rows:
            rows.append([row.name, "measured" if row.runs else "published", row.runs, *row.numbers])
        if self.training:
            rows[0].append("Training")
            for cells, (name, *_) in zip(rows[1:], self.rows, strict=True):
                fields = (f"{k}={by[name]}" for k, by in self.training.items() if name in by)
                cells.append(", ".join(fields))
        return text.as_csv(rows)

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
