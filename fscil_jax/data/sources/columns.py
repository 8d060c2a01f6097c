"""Which column of a list has the paths, which the labels, and which the split."""

import re
from pathlib import Path

from fscil_jax.core.errors import UserError, unknown
from fscil_jax.data.sources import roles
from fscil_jax.data.sources.layout import Layout
from fscil_jax.data.sources.tree import is_image_name

Rows = list[tuple[int, list[str]]]  # Each with the number of its line.
Columns = dict[str, int]
_HEADINGS = {  # Without case, spaces or punctuation, and by preference.
    "path": "path paths filepath imagepath filename file image imagename img fname imageid id",
    "label": "label labels class classname category target classid",
    "split": "split set subset partition",
}
_ALSO_LABELS = re.compile(  # For a list's only other column.
    r"(.*(label|class|category|species|breed).*|kind|type|name|diagnosis|dx|y|wnid|synset|genus)"
)
_YES, _NO = ("true", "1", "yes", "1.0"), ("false", "0", "no", "0.0")
_NO_SPLIT = "none"


def one_hot(body: Rows, columns: list[int]) -> list[int] | None:
    """If each row has a single 1 among 0s in these columns, which column that is."""
    marked = []
    for _, cells in body:
        rest = [at for at in columns if "".join(cells[at : at + 1]).lower() not in _NO]
        if len(rest) != 1 or "".join(cells[rest[0] : rest[0] + 1]).lower() not in _YES:
            return None
        marked += rest
    return marked


def by_heading(cells: list[str], layout: Layout) -> Columns:
    plain = list(map(plain_heading, cells))
    stated = {
        "path": layout.path_column,
        "label": layout.stated_label,
        "split": layout.split_column,
    }
    return {
        column: plain.index(name)
        for column, usual in _HEADINGS.items()
        for name in reversed(
            [plain_heading(stated[column] or "")] if stated[column] else usual.split()
        )
        if name in plain
    }


def could_head_labels(heading: str) -> bool:
    return bool(_ALSO_LABELS.fullmatch(plain_heading(heading)))


def by_next_row(rows: Rows, index: int, layout: Layout) -> Columns:
    """Above a row that names an image, the column of that name, unless the heading's does too."""
    cells, below = rows[index][1], rows[index + 1][1] if index + 1 < len(rows) else []
    naming = [at for at, cell in enumerate(below[: len(cells)]) if is_image_name(cell)]
    headed = by_heading(cells, layout)
    if (
        layout.path_column
        or not (naming and headed)
        or any(map(is_image_name, cells))
        or headed.get("path") in naming
    ):
        return {}
    return {"path": naming[0]}


def completed(
    columns: Columns, header: list[str], body: Rows, layout: Layout, file: Path
) -> Columns:
    for column, stated in (("label", layout.stated_label), ("split", layout.split_column)):
        # A list of names alone, as of unlabelled test images, has no column to mistake.
        lacking = stated and stated != _NO_SPLIT and column not in columns
        if lacking and (header[1:] or layout.as_released):
            raise UserError(f"In {file}: {unknown('column', str(stated), filter(None, header))}")
    if not layout.split_column:
        flags = [
            at
            for at, name in enumerate(header)
            if flag_meanings(name) and at not in columns.values()
        ]
        columns = (
            {"split": flags[0]} if flags else split_by_values(body, columns, layout)
        ) | columns
    return columns


def split_by_values(rows: Rows, taken: Columns, layout: Layout) -> Columns:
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


def flag_meanings(heading: str) -> dict[str, str]:
    """For a column such as is_valid, the split that each of its values means."""
    role, rest = roles.read(heading)
    if not role or set(rest) - {"is"}:
        return {}
    yes, no = ("train", "test") if role == "train" else (role, "train")
    return dict.fromkeys(_YES, yes) | dict.fromkeys(_NO, no)


def plain_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()
