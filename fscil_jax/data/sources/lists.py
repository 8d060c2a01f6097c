"""Matching the rows of lists to the image files that they mean."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fscil_jax.data.sources import roles, spreadsheets, tree
from fscil_jax.data.sources.columns import is_image_name
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import Layout
from fscil_jax.data.sources.tree import Folder
from fscil_jax.errors import UserError

_MOST_LISTS = 12  # In one folder. More are annotations, one an image.
_SUBMISSION = re.compile(r"submission|^sample(?!s)", re.IGNORECASE)
_SEVERAL = ""


class Index:
    """Finds a file by its path or, within a split, by its last names and without an extension."""

    def __init__(self, root: Folder) -> None:
        self._paths: dict[str, str] = {}
        self._by_role: dict[str, dict[str, str]] = {}
        for parts, folder in root.walk():
            role = next(filter(None, map(roles.plain, parts)), "")
            known, prefix = self._by_role.setdefault(role, {}), os.path.normpath(folder.path)
            for name in folder.images:
                path, stem = f"{folder.path}{os.sep}{name}", _key(name)
                self._paths[f"{prefix}{os.sep}{name}"] = path
                for key in (stem, f"{folder.name}/{stem}"):
                    known[key] = _SEVERAL if key in known else path

    def find(self, entry: Entry) -> str | None:
        if exact := self._paths.get(os.path.normpath(entry.path)):
            return exact
        *folders, name = entry.id.split("/")
        role = roles.read(entry.split).role or next(filter(None, map(roles.plain, folders)), "")
        # A row that says nothing of its split means the training image, if two share its name.
        order = (
            [role, ""] if role in self._by_role and role else ["", "train", "validation", "test"]
        )
        keys = ["/".join([*folders[-1:], _key(name)]), _key(name)]
        known = (self._by_role.get(split, {}) for split in order)
        return next((files[key] for files in known for key in keys if key in files), None) or None


def read(file: Path, layout: Layout) -> list[Entry]:
    """A list that the user named. An image without a label has its folder's name."""
    listed = list(spreadsheets.entries(file, file.parent, layout))
    if listed and not Path(listed[0].path).is_file():
        index = Index(tree.scan(file.parent))
        found = (index.find(entry._replace(split=entry.split or _role(file))) for entry in listed)
        listed = [e._replace(path=path or e.path) for e, path in zip(listed, found, strict=True)]
    labelled = [e._replace(class_name=e.class_name or Path(e.path).parent.name) for e in listed]
    if not any(e.class_name for e in listed) and len({e.class_name for e in labelled}) == 1:
        raise UserError(
            f"{file} needs a header row with the columns path and label: it has no labels."
        )
    return labelled


class Description(NamedTuple):
    """What one list says of each image, by path. `headed`: whether its label column is named so."""

    file: Path
    rows: dict[str, Entry]
    headed: bool


def describing(root: Folder, layout: Layout, *, needed: bool) -> list[Description]:
    """The lists near `root` that are about its images.

    Unless they are `needed`, one that cannot be read is passed over, if it has no split.
    """
    found, faults, index = [], [], None
    for file in (file for files in near(root) if len(files) <= _MOST_LISTS for file in files):
        sure = spreadsheets.headed_columns(file, layout)
        try:
            listed = list(spreadsheets.entries(file, file.parent, layout, needs_labels=needed))
        except UserError as fault:
            if "split" in sure:
                raise
            faults += [fault] * (file.suffix.lower() != ".txt")  # That may be any text.
            continue
        index, role = index or Index(root), _role(file)
        rows = [entry._replace(split=entry.split or role) for entry in listed]
        matched = {path: entry for entry in rows if (path := index.find(entry))}
        if 2 * len(matched) > len(rows):
            found.append(Description(file, matched, "label" in sure))
    if needed and faults and not any(e.class_name for each in found for e in each.rows.values()):
        raise faults[0]
    return found


def near(folder: Folder, depth: int = 2) -> Iterator[list[Path]]:
    """Folder by folder, the files that could be lists. Wrappers do not count towards the depth."""
    # A competition's sample submission has the right ids, and made-up labels.
    names = (name for name in folder.others if not _SUBMISSION.search(name))
    yield [Path(folder.path, name) for name in names if tree.suffix(name) in tree.TABLE_SUFFIXES]
    for child in (*folder.children, *folder.bare) if depth else ():
        yield from near(child, depth - (len(folder.children) > 1 or child in folder.bare))


def _role(file: Path) -> str:
    return roles.read(file.stem).role or roles.plain(file.parent.name)


def _key(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name
