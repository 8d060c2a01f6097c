"""Matching the rows of lists to the image files that they mean."""

import os
from collections.abc import Iterator
from pathlib import Path

from fscil_jax.data.sources import roles, spreadsheets, tree
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import Layout
from fscil_jax.data.sources.splits import STATE_THEM
from fscil_jax.data.sources.tree import Folder
from fscil_jax.errors import UserError

_MOST_LISTS = 12  # In one folder. More are annotations, one an image.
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
    if any(not entry.class_name and "/" not in entry.id for entry in listed):
        raise UserError(
            f"{file} needs a header row with the columns path and label: it has no labels."
        )
    return [e._replace(class_name=e.class_name or Path(e.path).parent.name) for e in listed]


def describing(
    root: Folder, layout: Layout, *, needed: bool
) -> tuple[dict[str, Entry], list[Path]]:
    """By path, what the lists near `root` say of its images; and which lists those are.

    Unless they are `needed`, one that cannot be read is passed over, if it has no split.
    """
    said: dict[str, Entry] = {}
    first_in: dict[str, str] = {}  # For each image, the first list that has it.
    used, faults, index = [], [], None
    for file in _candidates(root):
        try:
            listed = list(spreadsheets.entries(file, file.parent, layout, needs_labels=needed))
        except UserError as fault:
            if spreadsheets.has_split_column(file, layout):
                raise
            faults += [fault] * (file.suffix.lower() != ".txt")  # That may be any text.
            continue
        index = index or Index(root)
        rows = [entry._replace(split=entry.split or _role(file)) for entry in listed]
        found = {path: entry for entry in rows if (path := index.find(entry))}
        if 2 * len(found) > len(rows):
            used.append(file)
            for path, entry in found.items():
                first_in.setdefault(path, file.name)
                said[path] = _merged(said.get(path, entry), entry, used, needed)
    if needed and faults and not any(entry.class_name for entry in said.values()):
        raise faults[0]
    undecided = {first_in[path] for path, entry in said.items() if not entry.split}
    trains = any(roles.read(entry.split).role == "train" for entry in said.values())
    if len(undecided) + trains > 1 and not layout.split_column:
        raise UserError(
            f"The lists {' and '.join(file.name for file in used[:4])} in {root.path} name "
            f"different images, so they may be splits. {STATE_THEM}."
        )
    return said, used


def _merged(earlier: Entry, later: Entry, files: list[Path], needed: bool) -> Entry:
    if needed and len({earlier.class_name, later.class_name} - {""}) > 1:
        raise UserError(
            f"{files[-1]} gives {later.id} another label than {files[0]}. "
            "Name the lists to use with data.train_path and data.test_path."
        )
    tested = (
        entry.split
        for entry in (earlier, later)
        if roles.read(entry.split).role not in ("", "train")
    )
    split = next(tested, earlier.split or later.split)
    return earlier._replace(class_name=earlier.class_name or later.class_name, split=split)


def _candidates(folder: Folder, depth: int = 2) -> Iterator[Path]:
    tables = [name for name in folder.others if tree.suffix(name) in tree.TABLE_SUFFIXES]
    if len(tables) <= _MOST_LISTS:
        # A competition's sample submission has the right ids, and made-up labels.
        yield from (Path(folder.path, name) for name in tables if "submission" not in name.lower())
    for child in (*folder.children, *folder.bare) if depth else ():
        yield from _candidates(child, depth - (len(folder.children) > 1 or child in folder.bare))


def _role(file: Path) -> str:
    return roles.read(file.stem).role or roles.plain(file.parent.name)


def _key(name: str) -> str:
    return name.rpartition(".")[0] if spreadsheets.is_image_name(name) else name
