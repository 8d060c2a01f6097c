"""Files that give classes their readable names or their descriptions."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fscil_jax.core.errors import UserError
from fscil_jax.data.sources import spreadsheets
from fscil_jax.data.sources.columns import Rows

Pair = tuple[str, str]  # A class, and a text about it.

_SEPARATORS = "\t;|,"  # Prose has commas, so those are tried last.
_CLASS_HEADING = "(class|label|folder|category|wnid|synset|id)(id|name)?"
_TEXT_HEADINGS = {"name": "(readable|class)?name|readable", "description": r"descriptions?\d*"}


def read(file: Path, kind: str) -> list[Pair]:
    """From a CSV or a JSON file. `kind` is "name" or "description"."""
    text = spreadsheets.text_of(file)
    found = (_from_json if file.suffix.lower() == ".json" else _from_table)(text, file, kind)
    if not any(cell for _, cell in found):
        raise UserError(f"{file} gives no class a {kind}.")
    return found


def pairs(entries: Mapping[Any, Any] | Iterable[Any]) -> list[Pair]:
    """Each class may have one text or a list of them."""
    found = []
    for name, given in entries.items() if isinstance(entries, Mapping) else entries:
        texts = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(text, str) for text in texts):
            raise UserError(f"The class {name!r} needs a text or a list of texts, not {given!r}.")
        found += [(str(name), text) for text in texts]
    return found


def _from_json(text: str, file: Path, kind: str) -> list[Pair]:
    try:
        entries = json.loads(text, object_pairs_hook=tuple)  # A dict would drop a repeated class.
    except ValueError as error:
        raise UserError(f"{file} is not JSON: {error}.") from error
    if not isinstance(entries, tuple):
        raise UserError(f'{file} must hold one object, as in {{"n02099601": "its {kind}"}}.')
    return pairs(entries)


def _from_table(text: str, file: Path, kind: str) -> list[Pair]:
    """The separator is the one that reveals a header, or else two cells on every line."""
    tables = [list(spreadsheets.rows_of(text, separator, file)) for separator in _SEPARATORS]
    for rows in tables:
        for index, (_, header) in enumerate(rows):
            if columns := _columns(header, kind):
                return _below(header, rows[index + 1 :], columns, file)
    for rows in tables:
        if rows and all(len(cells) > 1 and not any(cells[2:]) for _, cells in rows):
            return [(cells[0], cells[1]) for _, cells in rows]
    raise UserError(
        f"{file} needs a class and its {kind} on each line, or a header row with the columns class "
        f"and {kind}. Quote any cell that holds the separator."
    )


def _columns(header: list[str], kind: str) -> list[int]:
    """The place of the classes and then those of the texts, if this row is a header."""
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]

    def headed(pattern: str) -> list[int]:
        return [at for at, heading in enumerate(headings) if re.fullmatch(pattern, heading)]

    texts = headed(_TEXT_HEADINGS[kind])
    classes = headed("class") + headed(_CLASS_HEADING) + headed("name")
    for at in classes:
        if others := [other for other in texts if other != at]:
            return [at, *others]
    return []


def _below(header: list[str], body: Rows, columns: list[int], file: Path) -> list[Pair]:
    found = []
    for line, cells in body:
        if any(cells[len(header) :]):
            raise UserError(
                f"Line {line} of {file} has more cells than the header. Quote any cell that holds "
                "the separator."
            )
        name, *texts = ("".join(cells[at : at + 1]) for at in columns)
        if any(texts) and not name:
            raise UserError(f"Line {line} of {file} has no class. Fill it in, or remove the line.")
        if cells != header:
            found += [(name, text) for text in texts]
    return found
