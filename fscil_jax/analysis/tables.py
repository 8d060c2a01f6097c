"""What a study returns: numbers or pictures, with the words needed to read them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, UInt8

from fscil_jax.core import text
from fscil_jax.core.errors import look_up

Style = Literal["published", "companion"]


@dataclass(frozen=True, kw_only=True)
class Table:
    """The numbers that a study returns. `table[column]` gives a column as a list.

    Attributes:
        title: What the table holds.
        note: What a reader needs to know about its figures.
        columns: The headings.
        rows: Their cells are text, numbers and None.
        chart: How `plot` draws it, or None if it is a table only.
        unit: That of the columns after the first.
        across: What those columns stand for, in a matrix.
        styles: The columns whose lines are `published`, or a `companion` of the one before.
        bands: For the columns whose lines have a band, its half-width in each row.
    """

    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    chart: Literal["lines", "bars", "matrix", "points", "intervals"] | None = None
    unit: str = "accuracy (%)"
    across: str = ""
    styles: Mapping[str, Style] = field(default_factory=dict)
    bands: Mapping[str, Sequence[float | None]] = field(default_factory=dict)

    def __getitem__(self, column: str) -> list[Any]:
        index = look_up("column", column, {name: i for i, name in enumerate(self.columns)})
        return [row[index] for row in self.rows]

    def __str__(self) -> str:
        return text.printable_lines(
            f"{self.title}\n{text.aligned([self.columns, *self.rows])}\n{self.note}"
        )

    def to_csv(self) -> str:
        """Give CSV text with the numbers in full."""
        return text.as_csv([self.columns, *self.rows])

    def to_latex(self) -> str:
        """Give LaTeX that needs no package, with the note below the table.

        With graphicx, it shrinks if it is wider than the line.
        """
        head, *rows = (
            [text.for_latex(text.shown(cell)) for cell in row] for row in (self.columns, *self.rows)
        )
        sides = "".join("l" if self.is_text(i) else "r" for i in range(len(self.columns)))
        return text.as_latex([[head], rows], sides, self.note, booktabs=False)

    def is_text(self, column: int) -> bool:
        return any(isinstance(row[column], str) for row in self.rows)


@dataclass(frozen=True, kw_only=True, eq=False)
class Gallery:
    """The grid of pictures that a study returns. `plot` draws it.

    Attributes:
        title: What the pictures show.
        note: How they were chosen.
        rows: A label for each row.
        columns: A label for each column.
        pictures: Their pixels, by row and column.
        values: A number for each picture, or None.
        heat_maps: A map to lay over each picture, or None.
    """

    title: str
    note: str
    rows: Sequence[str]
    columns: Sequence[str]
    pictures: UInt8[np.ndarray, "R C H W 3"]
    values: Float[np.ndarray, "R C"] | None = None
    heat_maps: Sequence[Sequence[Float[np.ndarray, "h w"] | None]] | None = None


def by_session(
    title: str, note: str, curves: Sequence[tuple[str, Sequence[Any]]], first: int = 0, **looks: Any
) -> Table:
    """A line for each of these named curves, which begin at the `first` session."""
    names, values = zip(*curves, strict=True)
    rows = [[session, *row] for session, row in enumerate(zip_longest(*values), start=first)]
    columns = ["session", *names]
    return Table(title=title, note=note, columns=columns, rows=rows, chart="lines", **looks)


def percent(right: Iterable[np.ndarray]) -> Any:
    """The share of true entries along the first axis of these batches, as floats."""
    return (100 * np.concatenate(list(right)).mean(axis=0)).tolist()
