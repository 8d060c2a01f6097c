"""Lists of images as people, spreadsheets and data set hubs save them."""

import csv
import io
import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fscil_jax.data.sources import roles
from fscil_jax.data.sources.columns import (
    Columns,
    Rows,
    by_heading,
    by_next_row,
    completed,
    flag_meanings,
    is_image_name,
    one_hot,
    plain_heading,
    split_by_values,
)
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import Layout
from fscil_jax.errors import UserError

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_THE_HEADER = 50
_NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}  # As in CelebA and Waterbirds.


def entries(
    file: Path, root: Path, layout: Layout | None = None, *, needs_labels: bool = True
) -> Iterator[Entry]:
    """Each listed image once. Its id is its name in the list, and its path that under `root`."""
    listed: dict[str, tuple[int, str, str]] = {}
    spellings: dict[str, str] = {}
    prefix = f"{root}{os.sep}"
    for line, row in _records(file, layout or Layout(), needs_labels):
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
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise UserError(
                f"{where} has the label {label!r}, and an earlier line {other!r}. "
                "Spell them alike, or rename one."
            )
        first, *meaning = listed.setdefault(name, (line, label, split))
        if meaning != [label, split]:
            raise UserError(
                f"{where} lists {name} with another label or split than line {first}. Keep one."
            )
        if first == line:
            yield Entry(name if Path(name[:3]).anchor else prefix + name, label, name, split)


def headed_columns(file: Path, layout: Layout) -> set[str]:
    """Which of "label" and "split" it has beyond doubt. A column `set` may be of playing cards."""
    with suppress(UserError):
        header, body, columns = _table(file, layout)
        sure = {"label"} & columns.keys() if header else set()
        if (at := columns.get("split")) is not None:
            words = (roles.read("".join(cells[at : at + 1])).role for _, cells in body)
            if any(words) or plain_heading("".join(header[at : at + 1])) not in ("set", "subset"):
                sure.add("split")
        return sure
    return set()


def lines(file: Path) -> list[tuple[int, str]]:
    """The filled lines of a one-column file, numbered, without quotes or empty cells."""
    stripped = (line.strip(f' "\xa0{_SEPARATORS}') for line in _text(file).splitlines())
    return [(number, line) for number, line in enumerate(stripped, start=1) if line]


def _records(
    file: Path, layout: Layout, needs_labels: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    header, body, columns = _table(file, layout)
    others = [at for at, name in enumerate(header) if name and at not in columns.values()]
    if "label" not in columns and len(others) == 1:
        columns["label"] = others[0]
    elif "label" not in columns and others and (marked := one_hot(body, others)):
        body = [
            (line, [*cells[: len(header)], header[at]])
            for (line, cells), at in zip(body, marked, strict=True)
        ]
        columns["label"], header = len(header), [*header, "label"]
    elif "label" not in columns and others and needs_labels:
        names = ", ".join(header[at] for at in others[:20])
        raise UserError(
            f"Which column of {file} is the label? Set data.label_column to one of: {names}."
        )
    flag = flag_meanings(header[columns["split"]]) if header and "split" in columns else {}
    if not flag and layout.split_column and "split" in columns:
        flag = _NUMBERED_SPLITS
    for line, cells in body:
        if any(cells[len(header or body[0][1]) :]):
            raise UserError(
                f"Line {line} of {file} has more cells than the first row. "
                "Quote any cell that holds the separator."
            )
        row = {name: "".join(cells[at : at + 1]) for name, at in columns.items()}
        yield line, row | ({"split": flag.get(row["split"].lower(), row["split"])} if flag else {})


def _table(file: Path, layout: Layout) -> tuple[list[str], Rows, Columns]:
    """The header if there is one, the rows below, and where the columns are.

    The separator is the one that reveals a header, or else a first cell that names an image.
    """
    text = _from_json_lines(file) if file.suffix.lower() == ".jsonl" else _text(file)
    starts = {s: list(islice(_rows(text, s, file), _ROWS_ABOVE_THE_HEADER)) for s in _SEPARATORS}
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
            row for row in islice(_rows(text, separator, file), index, None) if row[1] != header
        ]
        return header, body, completed(columns, header, body, layout, file)
    for separator in (*_SEPARATORS, " "):
        rows = list(_rows(text, separator, file)) if separator != " " else _by_spaces(text)
        first = next(
            (i for i, (_, c) in enumerate(rows[:_ROWS_ABOVE_THE_HEADER]) if is_image_name(c[0])),
            None,
        )
        if first is not None and (len(rows[first][1]) > 1 or separator == " "):
            columns = dict(zip(("path", "label"), range(len(rows[first][1])), strict=False))
            return [], rows[first:], split_by_values(rows[first:], columns, layout) | columns
    if file.suffix.lower() == ".txt":  # Names without extensions, which only the files can confirm.
        rows = [(n, line.split(maxsplit=1)) for n, line in lines(file) if not line.startswith("#")]
        labelled = all(len(cells) == 2 for _, cells in rows)
        return [], rows, {"path": 0} | ({"label": 1} if labelled else {})
    raise UserError(
        f"{file} needs a header row with the columns path and label (and, if you like, split). "
        "If yours have other names, set data.path_column and data.label_column."
    )


def _rows(text: str, separator: str, file: Path) -> Iterator[tuple[int, list[str]]]:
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


def _from_json_lines(file: Path) -> str:
    try:
        records = [dict(json.loads(line)) for line in _text(file).splitlines() if line.strip()]
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} does not have one JSON object a line: {error}.") from error
    writer = csv.DictWriter(
        out := io.StringIO(), list(dict.fromkeys(k for r in records for k in r))
    )
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue()


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
