"""Published figures in a user's CSV file, as people type it or copy it from a paper."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fscil_jax.analysis.paper.published import Published
from fscil_jax.analysis.run import Run
from fscil_jax.core import paths
from fscil_jax.core.errors import UserError
from fscil_jax.data.sources.benchmarks import BENCHMARKS
from fscil_jax.data.sources.columns import plain_heading
from fscil_jax.data.sources.spreadsheets import rows_of, text_of

Record = Mapping[str | int, str]  # A row's cells, by what their headings mean. A number: a session.

_HEADINGS = {
    "method": ("method", "methods", "name", "model", "approach"),
    "data": ("data", "dataset", "benchmark"),
    "source": ("source", "reference", "citation", "paper"),
    "first": ("first", "base", "firstsession", "basesession", "firstaccuracy"),
    "last": ("last", "final", "lastsession", "finalsession", "lastaccuracy", "finalaccuracy"),
    "accuracy_by_session": ("accuracybysession",),
    "backbone": ("backbone",),
    "metric": ("metric",),
}
_SESSION = re.compile(r"(?:session|sess|task|accuracy|acc|[sta])*(\d+)")
_FIGURE = re.compile(
    r"(\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?)\s*%?\s*[†‡*]*\s*(?:(?:±|\+/?-)\s*[\d.,]+\s*%?)?"
)
_MISSING = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "#n/a", "na", "nan", "null", "none"}


def read(path: str | os.PathLike[str], run: Run, metric: str) -> list[Published]:
    """A spreadsheet's rows, apart from those that it says are of another benchmark or metric."""
    file, data = paths.expanded(path), run.fields["data.name"]
    records = {
        line: record
        for line, record in _records(file).items()
        if plain_heading(record.get("metric") or "accuracy")
        in (plain_heading(metric), f"{metric}mean")
        and (data not in BENCHMARKS or _same_benchmark(record.get("data", ""), data))
    }
    several = len({record.get("backbone") for record in records.values()} - {""}) > 1
    rows: dict[str, Published] = {}
    for line, record in records.items():
        where, name = f"Line {line} of {file}", " ".join(record["method"].split())
        curve = _curve(record, len(run.manifest.sessions), where)
        if not (figures := [value for value in curve if value is not None]):
            continue  # A heading between the rows, or a remark below them.
        if max(figures) <= 1 and metric != "forgetting":
            raise UserError(f"{where} has no figure above 1. Write percentages, such as 51.61.")
        if several and record["backbone"]:
            name += f", {record['backbone']}"
        if not record["method"] or name in rows:
            raise UserError(f"{where} needs a method's name that no other line has, not {name!r}.")
        rows[name] = Published(name, curve, record.get("source", ""))
    if not rows:
        raise UserError(
            f"{file} has no row with figures for the metric {metric} on {data}. A row is taken "
            "for accuracy, unless it names another in a column headed metric."
        )
    return list(rows.values())


def _records(file: Path) -> dict[int, Record]:
    """By line. The separator is the one that reveals a header, which may have titles above it."""
    text = text_of(file)
    for separator in ",;\t|":
        lines = list(rows_of(text, separator, file))
        for index, (_, header) in enumerate(lines):
            columns, body = _columns(header), lines[index + 1 :]
            # Papers put the sessions' numbers below the other headings.
            if body and "method" in columns and {1, 2} <= (second := _columns(body[0][1])).keys():
                columns, header, body = columns | second, max(header, body[0][1], key=len), body[1:]
            if 0 not in columns.values():
                columns.setdefault("method", 0)
            has_figures = columns.keys() & {1, "last", "accuracy_by_session"}
            if has_figures and "method" in columns:
                return _below(header, columns, body, file)
    raise UserError(
        f"{file} needs a header such as method,0,1,2 with a column for each session, or "
        "method,first,last."
    )


def _below(
    header: list[str],
    columns: Mapping[str | int, int],
    lines: list[tuple[int, list[str]]],
    file: Path,
) -> dict[int, Record]:
    records: dict[int, Record] = {}
    for line, cells in lines:
        if any(cells[len(header) :]):
            raise UserError(
                f"Line {line} of {file} has more cells than the header. "
                "Quote any cell that holds the separator."
            )
        if cells != header:
            records[line] = {key: "".join(cells[at : at + 1]) for key, at in columns.items()}
    return records


def _columns(header: Sequence[str]) -> dict[str | int, int]:
    columns: dict[str | int, int] = {}
    for at, heading in enumerate(
        plain_heading(re.sub(r"\(.*\)|\.0$", "", cell)) for cell in header
    ):
        if session := _SESSION.fullmatch(heading):
            columns[int(session[1])] = at
        columns |= {key: at for key, words in _HEADINGS.items() if heading in words}
    return columns


def _curve(record: Record, sessions: int, where: str) -> list[float | None]:
    numbers = sorted(key for key in record if isinstance(key, int))
    cells = [record[number] for number in numbers] or record.get("accuracy_by_session", "").split()
    if not cells:
        cells = [record.get("first", ""), *[""] * (sessions - 1)]
        cells[-1] = record.get("last", "")
    elif numbers[:1] == [1] and "first" in record and len(cells) < sessions:
        cells.insert(0, record["first"])
    if len(cells) != sessions:
        raise UserError(
            f"{where} has {len(cells)} sessions, and the runs have {sessions} with the base "
            "session. Give each a column, and leave a cell empty where its figure is unknown."
        )
    return [_figure(cell, where) for cell in cells]


def _figure(cell: str, where: str) -> float | None:
    if cell.lower() in _MISSING:
        return None
    if not (found := _FIGURE.fullmatch(cell)) or (value := float(found[1].replace(",", "."))) > 100:
        raise UserError(f"{where} has {cell!r}, which is not a percentage such as 51.61.")
    return value


def _same_benchmark(written: str, name: str) -> bool:
    """CUB, CUB-200 and CUB-200-2011 are all cub200, but CIFAR-10 is not cifar100."""
    written, name = plain_heading(written), plain_heading(name)
    return written in ("", name.rstrip("0123456789")) or written.startswith(name)
