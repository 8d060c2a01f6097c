"""Lists of images as people, spreadsheets and data set hubs save them."""

import csv
import io
import json
import os
import posixpath
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from fscil_jax.core.errors import UserError
from fscil_jax.data.sources import roles
from fscil_jax.data.sources.columns import (
    Columns,
    Rows,
    by_heading,
    by_next_row,
    completed,
    could_head_labels,
    flag_meanings,
    one_hot,
    split_by_values,
)
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import Layout
from fscil_jax.data.sources.tree import is_image_name

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_THE_HEADER = 50
_NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}  # As in CelebA and Waterbirds.


class Table(NamedTuple):
    """The header if there is one, the rows below it, and where the columns are."""

    file: Path
    header: list[str]
    body: Rows
    columns: Columns

    def column(self, at: int) -> list[str]:
        return ["".join(cells[at : at + 1]) for _, cells in self.body]

    def unread(self) -> dict[str, int]:
        """The other columns, by their headings or numbers."""
        width = max((len(cells) for _, cells in self.body), default=0)
        return {
            "".join(self.header[at : at + 1]) or str(at + 1): at
            for at in range(width)
            if at not in self.columns.values()
        }


def read(file: Path, layout: Layout, *, needs_labels: bool = True) -> Table:
    table = _with_labels(_table(file, layout), layout, needs_labels)
    if layout.label_column == "none":
        table.columns.pop("label", None)
    elif "label" in table.columns and not layout.stated_label:
        _check_single_labels(table, layout)
    return table


def entries(table: Table, root: Path, layout: Layout) -> Iterator[Entry]:
    """Each listed image once. Its id is its name in the list, and its path that under `root`."""
    listed: dict[str, tuple[int, str, str]] = {}
    spellings: dict[str, str] = {}
    prefix, file = f"{root}{os.sep}", table.file
    for line, row in _records(table, layout):
        where = f"Line {line} of {file}"
        if empty := [column for column, cell in row.items() if not cell]:
            raise UserError(f"{where} has no {empty[0]}. Fill it in, or remove the line.")
        name = posixpath.normpath(row["path"].replace("\\", "/"))
        label = " ".join(row.get("label", "").split())  # Odd spaces must not make a second class.
        split = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", row.get("split", "")).lower()
        if split and not roles.read(split).role:
            raise UserError(
                f"{where} has the split {row['split']!r}. "
                "Write train or test, or set data.split_column=none. "
                "If 0, 1 and 2 mean train, val and test, name the column with data.split_column."
            )
        other = spellings.setdefault(label.casefold(), label)
        if other != label and layout.stated_label is None:
            raise UserError(
                f"{where} has the label {label!r}, and an earlier line {other!r}. "
                "Spell them alike or, if they are two classes, set data.label_column."
            )
        first, *meaning = listed.setdefault(name, (line, label, split))
        if meaning != [label, split]:
            raise UserError(
                f"{where} lists {name} with another label or split than line {first}. "
                "An image can have only one of each."
            )
        if first == line:
            yield Entry(name if Path(name[:3]).anchor else prefix + name, label, name, split)


def listed(file: Path, root: Path, label_column: str | None = None) -> list[Entry]:
    layout = Layout(label_column=label_column)
    return list(entries(read(file, layout), root, layout))


def lines(file: Path) -> list[tuple[int, str]]:
    """The filled lines of a one-column file, numbered, without quotes or empty cells."""
    stripped = (line.strip(f' "\xa0{_SEPARATORS}') for line in text_of(file).splitlines())
    return [(number, line) for number, line in enumerate(stripped, start=1) if line]


def _with_labels(table: Table, layout: Layout, needed: bool) -> Table:
    """Where no heading is a usual one for labels: the only other column, or one-hot columns."""
    file, header, body, columns = table
    others = [at for at, name in enumerate(header) if name and at not in columns.values()]
    if "label" in columns or not others or layout.label_column == "none":
        return table
    if len(others) == 1 and (layout.as_released or could_head_labels(header[others[0]])):
        return table._replace(columns=columns | {"label": others[0]})
    if marked := one_hot(body, others):
        kept = [at for at in range(len(header)) if at not in others]
        body = [
            (line, [*("".join(cells[i : i + 1]) for i in kept), header[at]])
            for (line, cells), at in zip(body, marked, strict=True)
        ]
        columns = {name: kept.index(at) for name, at in columns.items()} | {"label": len(kept)}
        return Table(file, [*(header[at] for at in kept), "label"], body, columns)
    if needed:
        raise UserError(
            f"Which column of {file} is the label? An image can have only one. Set "
            f"data.label_column to one of: {', '.join(header[at] for at in others[:20])}; or to "
            "none if the folders are the classes."
        )
    return table


def _check_single_labels(table: Table, layout: Layout) -> None:
    labels = table.column(table.columns["label"])
    tags = {label: re.findall(r"[^\s,;|+\[\]'\"]+", label) for label in set(labels)}
    alone = {own[0] for own in tags.values() if len(own) == 1}
    for (line, cells), label in zip(table.body, labels, strict=True):
        ragged = not table.header and any(cells[2:]) != any(table.body[0][1][2:])
        if ragged or (len(tags[label]) > 1 and alone >= set(tags[label])):
            return layout.refuse(
                f"Line {line} of {table.file} has another number of labels than others: "
                f"{' '.join(cells[1:]) if ragged else label!r}. An image can have only one. "
                "To take one column as it is, name it with data.label_column."
            )
    return None


def _records(table: Table, layout: Layout) -> Iterator[tuple[int, dict[str, str]]]:
    file, header, body, columns = table
    flag = flag_meanings(header[columns["split"]]) if header and "split" in columns else {}
    if not flag and layout.split_column and "split" in columns:
        flag = _NUMBERED_SPLITS
    for line, cells in body:
        if any(cells[len(header or body[0][1]) :]) and (header or not layout.stated_label):
            raise UserError(
                f"Line {line} of {file} has more cells than the first row. "
                "An image can have only one label. Quote any cell that holds the separator."
            )
        row = {name: "".join(cells[at : at + 1]) for name, at in columns.items()}
        yield line, row | ({"split": flag.get(row["split"].lower(), row["split"])} if flag else {})


def _table(file: Path, layout: Layout) -> Table:
    """The separator is the one that reveals a header, or else a first cell that names an image."""
    text = text_of(file, only_utf_8=layout.as_released)
    text = _from_json(text, file) if file.suffix.lower() in (".json", ".jsonl") else text
    starts = {s: list(islice(rows_of(text, s, file), _ROWS_ABOVE_THE_HEADER)) for s in _SEPARATORS}
    headers = [
        (separator, index, cells, columns)
        for separator, rows in starts.items()
        for index, (_, cells) in enumerate(rows)
        if "path" in (columns := by_heading(cells, layout) | by_next_row(rows, index, layout))
    ]
    for separator, index, header, columns in sorted(
        headers, key=lambda h: (-len(h[3]), -len(h[2]))
    )[:1]:
        body = [
            row for row in islice(rows_of(text, separator, file), index, None) if row[1] != header
        ]
        return Table(file, header, body, completed(columns, header, body, layout, file))
    for separator in (*_SEPARATORS, " "):
        rows = list(rows_of(text, separator, file)) if separator != " " else _by_spaces(text)
        first = next(
            (i for i, (_, c) in enumerate(rows[:_ROWS_ABOVE_THE_HEADER]) if is_image_name(c[0])),
            None,
        )
        if first is not None and (len(rows[first][1]) > 1 or separator == " "):
            return _headless(file, rows[first:], layout, spaced=separator == " ")
    if file.suffix.lower() == ".txt":  # Names without extensions, which only the files can confirm.
        rows = [(n, line.split(maxsplit=1)) for n, line in lines(file) if not line.startswith("#")]
        if all(len(cells) == 2 for _, cells in rows):
            return _headless(file, rows, layout, spaced=True)
        return Table(file, [], rows, {"path": 0})
    raise UserError(
        f"{file} needs a header row with the columns path and label (and, if you like, split). "
        "If yours have other names, set data.path_column and data.label_column."
    )


def _headless(file: Path, rows: Rows, layout: Layout, *, spaced: bool) -> Table:
    """The path comes first and the label second, unless that column says train and test."""
    columns = dict(zip(("path", "label"), range(len(rows[0][1]) if rows else 1), strict=False))
    if layout.as_released:
        return Table(file, [], rows, split_by_values(rows, columns, layout) | columns)
    rows = _in_columns(rows) if spaced else rows
    width = len(rows[0][1]) if rows else 1
    one_value = len({tuple(cells[1:2]) for _, cells in rows}) == 1  # As of a class named train.
    split = split_by_values(rows, {"path": 0, "label": 1} if one_value else {"path": 0}, layout)
    free = [at for at in range(1, width) if at not in split.values()]
    if (layout.stated_label or "").isdecimal():
        free = [int(layout.stated_label or 0) - 1]
    elif spaced and free[1:] and layout.label_column != "none":
        raise UserError(
            f"{file} has {width} columns separated by spaces, and no header. An image can have "
            "only one label: set data.label_column to its column's number, such as 2."
        )
    return Table(file, [], rows, {"path": 0} | split | ({"label": free[0]} if free else {}))


def _in_columns(rows: Rows) -> Rows:
    """After a path, spaces divide numbers and splits, and not the words of one label."""
    parted = []
    for line, cells in rows:
        words = " ".join(cells).split(" ")
        end = next((at for at, word in enumerate(words) if is_image_name(word)), 0) + 1
        parted.append((line, " ".join(words[:end]), " ".join(words[end:]).split()))
    table = []
    for line, path, rest in parted:
        split = [rest.pop()] if rest[1:] and roles.plain(rest[-1]) else []
        numbers = sum(word.lstrip("-").replace(".", "", 1).isdecimal() for word in rest)
        several = numbers > 1 or (numbers and rest[0].isdecimal())
        table.append((line, [path, *(rest if several else filter(None, [" ".join(rest)])), *split]))
    return table


def rows_of(text: str, separator: str, file: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"Line {reader.line_num} of {file} is not CSV: {error}.") from error


def _by_spaces(text: str) -> Rows:
    """Lines of a path, which may have spaces itself, and perhaps a label."""
    stripped = ((number, line.strip()) for number, line in enumerate(text.splitlines(), start=1))
    return [
        (n, [line] if is_image_name(line) else line.rsplit(maxsplit=1))
        for n, line in stripped
        if line
    ]


def _from_json(text: str, file: Path) -> str:
    """As CSV: an object a line, or CoOp's lists of a path, a number and a class for each split."""
    try:
        if file.suffix.lower() == ".jsonl":
            records = [dict(json.loads(line)) for line in text.splitlines() if line.strip()]
        else:
            records = [
                {"path": path, "label": name, "split": split}
                for split, rows in dict(json.loads(text)).items()
                for path, _, name in rows
            ]
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{file} has neither a JSON object a line nor CoOp's splits: {error}."
        ) from error
    writer = csv.DictWriter(
        out := io.StringIO(), list(dict.fromkeys(k for r in records for k in r))
    )
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue()


def text_of(file: Path, *, only_utf_8: bool = False) -> str:
    encodings = ["utf_8"] if only_utf_8 else ["utf_8", "utf_16", "cp1252"]  # By preference.
    try:
        # Paths and numbers are not prose, so a text is not judged by how orderly it looks.
        readings = charset_normalizer.from_path(file, cp_isolation=encodings, threshold=99)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    found = min(readings, key=lambda reading: encodings.index(reading.encoding), default=None)
    if found is None or "\0" in (text := str(found)):
        raise UserError(f"{file} is not text in a known encoding. Save it as 'CSV UTF-8'.")
    return io.StringIO(text, newline=None).read()
