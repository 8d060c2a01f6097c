"""A paper's table as text, Markdown, LaTeX, CSV and curves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fscil_jax.analysis.tables import Table, by_session
from fscil_jax.core import text
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.scores.metrics import Estimate

_MOST_CURVES = 12  # Of each kind, measured and published. More cannot be told apart.


class Row(NamedTuple):
    """`runs` is None for published figures. A cell is a mean and its spread."""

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
    spread: str


@dataclass(frozen=True, kw_only=True)
class PaperTable:
    """The table that `table` returns. Printing it gives aligned text, and `plot` its curves.

    The best measured figure of each column is bold. Published ones take no part in that.

    Attributes:
        columns: The headings of the figures.
        rows: Each has a `name`, a number of `runs`, which is None if the row is a published one,
            and `cells`. A cell is None, or a mean and its spread.
        labels: For each row, the text that is printed before its figures, by heading.
        details: For each row, what the CSV adds after its figures, by heading.
        best: For each column that has a best figure, `max` or `min`.
        unit: What the figures are, or None if they are costs, which have three significant digits.
        spread: It is `interval` for half of a 95 % interval, `std` or `none`.
        caption: What the columns hold.
        meaning: Sentences on how the figures were found.
        caveats: Sentences on how the rows differ in their training or data.
    """

    columns: Sequence[str]
    rows: Sequence[Row]
    labels: Sequence[Mapping[str, str]]
    details: Sequence[Mapping[str, str]]
    best: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    unit: str | None = "Accuracy (%)"
    spread: str = "interval"
    caption: str = ""
    meaning: Sequence[str] = ()
    caveats: Sequence[str] = ()

    @property
    def footnotes(self) -> list[str]:
        """The sentences that belong below the table."""
        return [*self.meaning, *self.caveats]

    @property
    def note(self) -> str:
        """The caption and the footnotes, as one paragraph."""
        return " ".join([self.caption, *self.footnotes])

    def __str__(self) -> str:
        lines = map(_side_by_side, self._lines(_Style(text.printable, "{}", "*{}", "± {}")))
        contested = self.best and sum(row.runs is not None for row in self.rows) > 1
        note = f"{self.note} * marks the best." if contested else self.note
        return f"{text.aligned(list(lines))}\n\n{text.printable(note)}"

    def to_markdown(self) -> str:
        """Give a Markdown table, with the note below it."""
        style = _Style(text.for_markdown, "{}", "**{}**", "± {}")
        head, *rows = map(_side_by_side, self._lines(style))
        return f"{text.as_markdown(head, rows)}\n{text.for_markdown(self.note)}\n"

    def to_latex(self) -> str:
        """Give LaTeX to `\\input`, with the footnotes below and the caption's facts as a comment.

        It needs the package booktabs. With graphicx, it shrinks if it is wider than the line.
        """
        spread = r"\raisebox{{2pt}}{{\scriptsize$\pm{}$}}"  # Nearer its mean than the next row.
        style = _Style(text.for_latex, "${}$", r"\mathbf{{{}}}", spread)
        head, *rows = map(_stacked, self._lines(style))
        measured = sum(row.runs is not None for row in self.rows)
        parts = [head], rows[:measured], rows[measured:]
        groups = [[line for row in part for line in row] for part in parts]
        sides = "".join("l" if name == "Method" else "c" for name in self.labels[0])
        sides += "r" * len(self.columns)
        table = text.as_latex(groups, sides, " ".join(self.footnotes), booktabs=True)
        return f"% {text.printable(self.caption)}\n{table}"

    def to_csv(self) -> str:
        """Give CSV text with the numbers in full, and each spread in a column of its own."""
        spread = "std" if self.spread == "std" else "interval"
        columns = [heading for name in self.columns for heading in (name, f"{name} {spread}")]
        more = list(dict.fromkeys(heading for details in self.details for heading in details))
        lines: list[list[object]] = [["Method", "Source", "Runs", *columns, *more]]
        for row, details in zip(self.rows, self.details, strict=True):
            source = "measured" if row.runs else "published"
            lines.append([row.name, source, row.runs, *row.numbers, *map(details.get, more)])
        return text.as_csv(lines)

    def curves(self) -> Table:
        """Give each row's means by session, with their spreads as bands, for `plot` to draw."""
        sessions = {int(name): at for at, name in enumerate(self.columns) if name.isdecimal()}
        if not sessions:
            raise UserError("This table has no column for each session, so it has no curves.")
        curves, bands, styles = [], {}, dict[str, Any]()
        for number in self._drawn(self.columns[max(sessions.values())]):
            row, label = self.rows[number], self.labels[number]["Method"]
            cells = [row.cells[at] or (None, None) for at in sessions.values()]
            curves.append((label, [mean for mean, _ in cells]))
            bands[label] = [spread for _, spread in cells]
            if row.runs is None:
                styles[label] = "published"
        title, note = f"{self.unit} by session", " ".join(self.footnotes)
        first = min(sessions)
        return by_session(title, note, curves, first, styles=styles, bands=bands, unit=self.unit)

    def _drawn(self, last: str) -> list[int]:
        """The numbers of the rows to draw: all, or those that end best."""
        at, sign = self.columns.index(last), 1 if self.best[last] is min else -1
        ends = [sign * cell[0] if (cell := row.cells[at]) else np.inf for row in self.rows]
        ranked = sorted(range(len(ends)), key=ends.__getitem__)
        drawn = [n for n in ranked if self.rows[n].runs][:_MOST_CURVES]
        drawn += [n for n in ranked if not self.rows[n].runs][:_MOST_CURVES]
        if len(drawn) < len(ends):
            warn(f"Of {len(ends)} rows, the figure has the {len(drawn)} that end best.")
        return sorted(drawn)

    def _lines(self, style: _Style) -> list[list[tuple[str, str]]]:
        """Each cell is its text, and a spread or a unit that goes beside or below it."""
        units = (name.partition(" (") for name in self.columns)
        head = [(style.escape(name), "") for name in self.labels[0]]
        lines = [head + [(name, bracket.strip() + unit) for name, bracket, unit in units]]
        best = list(map(self._best, range(len(self.columns))))
        for row, labels in zip(self.rows, self.labels, strict=True):
            lines.append([(style.escape(labels.get(name, "")), "") for name in self.labels[0]])
            for cell, winning in zip(row.cells, best, strict=True):
                lines[-1].append(self._shown(cell, style, winning if row.runs else None))
        return lines

    def _best(self, column: int) -> str | None:
        """As it is printed, so that figures that look equal are marked alike."""
        means = [cell[0] for row in self.rows if row.runs and (cell := row.cells[column])]
        choose = self.best.get(self.columns[column])
        return self._rounded(choose(means)) if choose and len(means) > 1 else None

    def _shown(self, cell: Estimate | None, style: _Style, best: str | None) -> tuple[str, str]:
        if cell is None:
            return "-", ""
        mean = self._rounded(cell[0])
        shown = style.number.format(style.bold.format(mean) if mean == best else mean)
        return shown, "" if cell[1] is None else style.spread.format(self._rounded(cell[1]))

    def _rounded(self, number: float) -> str:
        if self.unit:
            return f"{number:.2f}"
        return np.format_float_positional(number, 3, unique=False, fractional=False, trim="-")


def _side_by_side(line: Sequence[tuple[str, str]]) -> list[str]:
    return [" ".join(filter(None, cell)) for cell in line]


def _stacked(line: Sequence[tuple[str, str]]) -> list[Sequence[str]]:
    """With the spreads on a line of their own, a dozen sessions fit a page."""
    return [cells for cells in zip(*line, strict=True) if any(cells)]
