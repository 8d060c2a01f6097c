"""Lists of images as people and spreadsheets save them."""

import csv
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from fscil_jax.data.dataset import Dataset
from fscil_jax.data.images import EXTENSIONS
from fscil_jax.data.sources import folders
from fscil_jax.data.sources.folders import Entry
from fscil_jax.errors import UserError

SUFFIXES = (".csv", ".tsv", ".txt")

_SEPARATORS = ",;\t|"
_HEADINGS = {  # Without case, spaces or punctuation, and by preference.
    "path": ("path", "paths", "filepath", "imagepath", "filename", "file", "image", "imagename"),
    "label": ("label", "labels", "class", "classname", "category"),
    "split": ("split", "set", "subset"),
}


def read(file: Path) -> Dataset:
    """A table of paths and labels, with or without a column that says train or test."""
    splits: dict[str, list[Entry]] = {}
    for split, entry in entries(file, file.parent):
        splits.setdefault(split, []).append(entry)
    train = [entry for name in ("", *folders.TRAIN_NAMES) for entry in splits.pop(name, [])]
    if not train:
        raise UserError(f"{file} lists no training images.")
    return folders.assemble(train, folders.choose_test(splits, file))


def entries(file: Path, root: Path) -> Iterator[tuple[str, Entry]]:
    """Each listed image once, with its split ("" if there is no such column)."""
    listed: dict[str, tuple[int, str, str]] = {}
    spellings: dict[str, str] = {}
    for line, row in _records(file):
        where = f"Line {line} of {file}"
        if empty := [column for column, cell in row.items() if not cell]:
            raise UserError(f"{where} has no {empty[0]}. Fill it in, or remove the line.")
        name = PurePosixPath(row["path"].replace("\\", "/")).as_posix()
        label = " ".join(row["label"].split())  # Odd spaces must not make a second class.
        split = row.get("split", "").lower()
        if split not in ("", *folders.TRAIN_NAMES, *folders.TEST_NAMES):
            raise UserError(f"{where} has the split {row['split']!r}. Write train or test.")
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
            yield split, Entry(os.fspath(root / name), label, name)


def lines(file: Path) -> list[tuple[int, str]]:
    """The filled lines of a one-column file, numbered, without quotes or empty cells."""
    stripped = (line.strip(f' "\xa0{_SEPARATORS}') for line in _text(file).splitlines())
    return [(number, line) for number, line in enumerate(stripped, start=1) if line]


def is_image_name(text: str) -> bool:
    return PurePosixPath(text).suffix.lower() in EXTENSIONS


def _records(file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header. The separator is the one that reveals a header."""
    text = _text(file)
    tables = [list(_rows(text, separator, file)) for separator in _SEPARATORS]
    for rows in tables:
        for index, (_, header) in enumerate(rows):
            if columns := _by_heading(header):
                body = [(line, cells) for line, cells in rows[index:] if cells != header]
                return _picked(body, _split_column(body, columns) | columns, len(header), file)
    for rows in tables:
        if rows and (columns := _without_heading(rows[0][1])):
            return _picked(rows, columns, len(columns), file)
    raise UserError(
        f"{file} needs a header row with the columns path and label (and, if you like, split)."
    )


def _picked(
    rows: list[tuple[int, list[str]]], columns: dict[str, int], width: int, file: Path
) -> Iterator[tuple[int, dict[str, str]]]:
    for line, cells in rows:
        if any(cells[width:]):
            raise UserError(
                f"Line {line} of {file} has more cells than the first row. "
                "Quote any cell that holds the separator."
            )
        yield line, {name: "".join(cells[at : at + 1]) for name, at in columns.items()}


def _by_heading(cells: list[str]) -> dict[str, int] | None:
    plain = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    columns = {
        column: plain.index(name)
        for column, names in _HEADINGS.items()
        for name in reversed(names)
        if name in plain
    }
    return columns if {"path", "label"} <= columns.keys() else None


def _split_column(rows: list[tuple[int, list[str]]], taken: dict[str, int]) -> dict[str, int]:
    """Under any heading, a column of nothing but train and test: to ignore it would mix them."""
    words = {*folders.TRAIN_NAMES, *folders.TEST_NAMES}
    for at, cells in enumerate(zip(*(cells for _, cells in rows), strict=False)):
        if at not in taken.values() and {cell.lower() for cell in cells} <= words:
            return {"split": at}
    return {}


def _without_heading(cells: list[str]) -> dict[str, int] | None:
    if len(cells) in (2, 3) and is_image_name(cells[0]):
        return dict(zip(_HEADINGS, range(len(cells)), strict=False))
    return None


def _rows(text: str, separator: str, file: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"Line {reader.line_num} of {file} is not CSV: {error}.") from error


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
