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

from fscil_jax.data.images import EXTENSIONS
from fscil_jax.data.sources import roles, tree
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import Layout
from fscil_jax.errors import UserError, unknown

Rows = list[tuple[int, list[str]]]  # Each with the number of its line.
Columns = dict[str, int]

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_THE_HEADER = 50
_HEADINGS = {  # Without case, spaces or punctuation, and by preference.
    "path": "path paths filepath imagepath filename file image imagename img fname imageid id",
    "label": "label labels class classname category target classid",
    "split": "split set subset partition",
}
_YES, _NO = ("true", "1", "yes", "1.0"), ("false", "0", "no", "0.0")
_NO_SPLIT = "none"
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
            if any(words) or _plain("".join(header[at : at + 1])) not in ("set", "subset"):
                sure.add("split")
        return sure
    return set()


def lines(file: Path) -> list[tuple[int, str]]:
    """The filled lines of a one-column file, numbered, without quotes or empty cells."""
    stripped = (line.strip(f' "\xa0{_SEPARATORS}') for line in _text(file).splitlines())
    return [(number, line) for number, line in enumerate(stripped, start=1) if line]


def is_image_name(text: str) -> bool:
    return tree.suffix(text) in EXTENSIONS


def _records(
    file: Path, layout: Layout, needs_labels: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    header, body, columns = _table(file, layout)
    others = [at for at, name in enumerate(header) if name and at not in columns.values()]
    if "label" not in columns and len(others) == 1:
        columns["label"] = others[0]
    elif "label" not in columns and others and (marked := _one_hot(body, others)):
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
    flag = _flag(header[columns["split"]]) if header and "split" in columns else {}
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


def _one_hot(body: Rows, columns: list[int]) -> list[int] | None:
    """If each row has a single 1 among 0s in these columns, which column that is."""
    marked = []
    for _, cells in body:
        rest = [at for at in columns if "".join(cells[at : at + 1]).lower() not in _NO]
        if len(rest) != 1 or "".join(cells[rest[0] : rest[0] + 1]).lower() not in _YES:
            return None
        marked += rest
    return marked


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
        if "path" in (columns := _by_heading(cells, layout) | _by_next_row(rows, index, layout))
    ]
    for separator, index, header, columns in sorted(
        headers, key=lambda h: (-len(h[3]), -len(h[2]))
    )[:1]:
        body = [
            row for row in islice(_rows(text, separator, file), index, None) if row[1] != header
        ]
        return header, body, _completed(columns, header, body, layout, file)
    for separator in (*_SEPARATORS, " "):
        rows = list(_rows(text, separator, file)) if separator != " " else _by_spaces(text)
        first = next(
            (i for i, (_, c) in enumerate(rows[:_ROWS_ABOVE_THE_HEADER]) if is_image_name(c[0])),
            None,
        )
        if first is not None and (len(rows[first][1]) > 1 or separator == " "):
            columns = dict(zip(("path", "label"), range(len(rows[first][1])), strict=False))
            return [], rows[first:], _split_by_values(rows[first:], columns, layout) | columns
    if file.suffix.lower() == ".txt":  # Names without extensions, which only the files can confirm.
        rows = [(n, line.split(maxsplit=1)) for n, line in lines(file) if not line.startswith("#")]
        labelled = all(len(cells) == 2 for _, cells in rows)
        return [], rows, {"path": 0} | ({"label": 1} if labelled else {})
    raise UserError(
        f"{file} needs a header row with the columns path and label (and, if you like, split). "
        "If yours have other names, set data.path_column and data.label_column."
    )


def _by_heading(cells: list[str], layout: Layout) -> Columns:
    plain = list(map(_plain, cells))
    stated = {
        "path": layout.path_column,
        "label": layout.label_column,
        "split": layout.split_column,
    }
    return {
        column: plain.index(name)
        for column, usual in _HEADINGS.items()
        for name in reversed([_plain(stated[column] or "")] if stated[column] else usual.split())
        if name in plain
    }


def _by_next_row(rows: Rows, index: int, layout: Layout) -> Columns:
    """Above a row that names an image, the column of that name, unless the heading's does too."""
    cells, below = rows[index][1], rows[index + 1][1] if index + 1 < len(rows) else []
    naming = [at for at, cell in enumerate(below[: len(cells)]) if is_image_name(cell)]
    headed = _by_heading(cells, layout)
    if (
        layout.path_column
        or not (naming and headed)
        or any(map(is_image_name, cells))
        or headed.get("path") in naming
    ):
        return {}
    return {"path": naming[0]}


def _completed(
    columns: Columns, header: list[str], body: Rows, layout: Layout, file: Path
) -> Columns:
    for column, stated in (("label", layout.label_column), ("split", layout.split_column)):
        if stated and stated != _NO_SPLIT and column not in columns:
            raise UserError(f"In {file}: {unknown('column', stated, filter(None, header))}")
    if not layout.split_column:
        flags = [at for at, name in enumerate(header) if _flag(name) and at not in columns.values()]
        columns = (
            {"split": flags[0]} if flags else _split_by_values(body, columns, layout)
        ) | columns
    return columns


def _split_by_values(rows: Rows, taken: Columns, layout: Layout) -> Columns:
    """Under any heading, a column that says train and test: to ignore it would mix them."""
    width = max((len(cells) for _, cells in rows), default=0)
    for at in (
        at for at in range(width) if at not in taken.values() and layout.split_column != _NO_SPLIT
    ):
        values = {cells[at] for _, cells in rows if at < len(cells)}
        found = {roles.read(value).role for value in values} if len(values) <= 8 else {""}
        if "" not in found or (found & {"train", "test"} and (len(found) > 2 or len(values) <= 3)):
            return {"split": at}
    return {}


def _flag(heading: str) -> dict[str, str]:
    """For a column such as is_valid, the split that each of its values means."""
    role, rest = roles.read(heading)
    if not role or set(rest) - {"is"}:
        return {}
    yes, no = ("train", "test") if role == "train" else (role, "train")
    return dict.fromkeys(_YES, yes) | dict.fromkeys(_NO, no)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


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
