"""Matching the rows of lists to the image files that they mean."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fscil_jax.core import paths
from fscil_jax.core.errors import UserError
from fscil_jax.data.sources import roles, spreadsheets, tree
from fscil_jax.data.sources.columns import is_image_name
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import Layout, names_in
from fscil_jax.data.sources.spreadsheets import Table
from fscil_jax.data.sources.tree import Folder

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


class Description(NamedTuple):
    """What one list says of each image, by path. `unmatched` rows name no one file."""

    table: Table
    rows: dict[str, Entry]
    unmatched: list[Entry]


def read(file: Path, layout: Layout, within: Path | None = None) -> tuple[Table, list[Entry]]:
    """A list that the user named. An image without a label has its folder's name."""
    table, ignore = spreadsheets.read(file, layout), names_in(layout.ignore)
    roots = [file.parent, *([within] if within and not layout.as_released else [])]
    if layout.image_root:
        roots = [_image_root(layout.image_root, file, within)]
    listed = _located(table, roots, layout)
    listed = [e for e in listed if not any(tree.matches(p, ignore) for p in _ways(e, ignore))]
    labelled = [e._replace(class_name=e.class_name or Path(e.path).parent.name) for e in listed]
    if not any(e.class_name for e in listed) and len({e.class_name for e in labelled}) == 1:
        raise UserError(
            f"{file} needs a header row with the columns path and label: it has no labels."
        )
    return table, labelled


def _ways(entry: Entry, ignore: tuple[str, ...]) -> list[Path]:
    return [Path(entry.path), *Path(entry.id).parents] if ignore else []


def _image_root(given: str, file: Path, within: Path | None) -> Path:
    places = [(within or file.parent) / given, paths.expanded(given)]
    if (root := next(filter(Path.is_dir, places), None)) is None:
        raise UserError(
            f"data.image_root is no folder: there is no {places[0]} and no {places[1]}."
        )
    return root


def _located(table: Table, roots: list[Path], layout: Layout) -> list[Entry]:
    """The rows with their files, in the first of `roots` that has any of them."""
    for root in roots:
        listed = list(spreadsheets.entries(table, root, layout))
        if not listed or Path(listed[0].path).is_file():
            return listed
        top, role = tree.scan(root, names_in(layout.ignore)), _role(table.file)
        for _, folder in () if layout.as_released else top.walk():
            # A mask has its photo's name.
            folder.children = [c for c in folder.children if not _only_masks(c.name)]
        index = Index(top)
        found = [index.find(entry._replace(split=entry.split or role)) for entry in listed]
        if any(found) or layout.as_released:
            return [e._replace(path=path or e.path) for e, path in zip(listed, found, strict=True)]
    raise UserError(
        f"{table.file} names images such as {listed[0].id}, and none is in {roots[-1]}. "
        "Set data.image_root to the folder in which its paths start."
    )


def _only_masks(name: str) -> bool:
    return roles.says_mask(name) and roles.MASKS.issuperset(roles.read(name).rest)


def describing(
    root: Folder, layout: Layout, *, needed: bool
) -> tuple[list[Description], dict[Path, str]]:
    """The lists near `root` that are about its images, and why others could not be read."""
    found, faults, index = [], {}, None
    for file in (file for files in near(root) if len(files) <= _MOST_LISTS for file in files):
        start = file.parent
        if layout.image_root:
            start = _image_root(layout.image_root, file, Path(root.path))
        try:
            table = spreadsheets.read(file, layout, needs_labels=needed)
            listed = list(spreadsheets.entries(table, start, layout))
        except UserError as fault:
            faults[file] = str(fault)
            continue
        index, role = index or Index(root), _role(file)
        rows = [entry._replace(split=entry.split or role) for entry in listed]
        files = [index.find(entry) for entry in rows]
        matched = {path: entry for entry, path in zip(rows, files, strict=True) if path}
        if 2 * len(matched) > len(rows):
            unmatched = [entry for entry, path in zip(rows, files, strict=True) if not path]
            found.append(Description(table, matched, unmatched))
    return found, faults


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
