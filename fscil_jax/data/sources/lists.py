"""Matching the rows of lists to image files, which then take their classes and splits."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fscil_jax.core import paths
from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.data.sources import roles, splits, spreadsheets, tree
from fscil_jax.data.sources.entries import Entry, canonical
from fscil_jax.data.sources.layout import STATE_THEM, Layout, names_in
from fscil_jax.data.sources.spreadsheets import Table
from fscil_jax.data.sources.tree import Folder, is_image_name

_MOST_LISTS = 12  # In one folder. More are annotations, one an image.
_SUBMISSION = re.compile(r"submission|^sample(?!s)", re.IGNORECASE)
_SEVERAL = ""


class Index:
    """Finds a file by its path or, within a split, by its last names and without an extension."""

    def __init__(self, root: Folder, *, exact: bool = False) -> None:
        """Unless it is `exact`, accents match however they are encoded."""
        self._spelt = str if exact else canonical
        self._paths: dict[str, str] = {}
        self._by_role: dict[str, dict[str, str]] = {}
        for parts, folder in root.walk():
            role = next(filter(None, map(roles.plain, parts)), "")
            known, prefix = self._by_role.setdefault(role, {}), os.path.normpath(folder.path)
            last = folder.name
            for name in folder.images:
                path, stem = f"{folder.path}{os.sep}{name}", _key(name)
                self._paths[f"{prefix}{os.sep}{name}"] = path
                for key in map(self._spelt, (stem, f"{last}/{stem}")):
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
        keys = list(map(self._spelt, ("/".join([*folders[-1:], _key(name)]), _key(name))))
        known = (self._by_role.get(split, {}) for split in order)
        return next((files[key] for files in known for key in keys if key in files), None) or None


class Description(NamedTuple):
    """What one list says of each image, by path. `unmatched` rows name no one file."""

    table: Table
    rows: dict[str, Entry]
    unmatched: list[Entry]


class Reading(NamedTuple):
    """The images that have a class, the `loose` others, and the lists near them, read or not."""

    root: Folder
    entries: list[Entry]
    loose: list[Entry]
    by_list: bool
    lists: list[Description]
    faults: dict[Path, str]


def read(file: Path, layout: Layout, within: Path | None = None) -> tuple[Table, list[Entry]]:
    """A list that the user named. An image without a label has its folder's name."""
    table = spreadsheets.read(file, layout)
    listed = _located(table, layout, within)
    if ignore := names_in(layout.ignore):
        ways = ((entry, [Path(entry.path), *Path(entry.id).parents]) for entry in listed)
        listed = [entry for entry, own in ways if not any(tree.matches(p, ignore) for p in own)]
    labelled = [e._replace(class_name=e.class_name or Path(e.path).parent.name) for e in listed]
    if not any(e.class_name for e in listed) and len({e.class_name for e in labelled}) == 1:
        raise UserError(
            f"{file} needs a header row with the columns path and label: it has no labels."
        )
    return table, labelled


def _image_root(given: str, file: Path, within: Path | None) -> Path:
    places = [(within or file.parent) / given, paths.expanded(given)]
    if (root := next(filter(Path.is_dir, places), None)) is None:
        raise UserError(
            f"data.image_root is no folder: there is no {places[0]} and no {places[1]}."
        )
    return root


def _located(table: Table, layout: Layout, within: Path | None) -> list[Entry]:
    """The rows with their files: beside the list or, if none is there, `within` the data."""
    roots = [table.file.parent, *filter(None, [within])]
    if layout.image_root:
        roots = [_image_root(layout.image_root, table.file, within)]
    for root in roots:
        listed = list(spreadsheets.entries(table, root, layout))
        accented = (entry for entry in listed if not entry.id.isascii())
        if all(Path(entry.path).is_file() for entry in (*listed[:1], *accented)):
            return listed
        top, role = tree.scan(root, names_in(layout.ignore)), roles.of_file(table.file)
        if not layout.as_released:  # A mask has its photo's name.
            top.set_aside(lambda _, folder: _only_masks(folder.name))
        index = Index(top)
        found = [
            e.path if Path(e.path).is_file() else index.find(e._replace(split=e.split or role))
            for e in listed
        ]
        if any(found):
            return [e._replace(path=path or e.path) for e, path in zip(listed, found, strict=True)]
    layout.refuse(
        f"{table.file} names images such as {listed[0].id}, and none is in {roots[-1]}. "
        "Set data.image_root to the folder in which its paths start."
    )
    return listed


def _only_masks(name: str) -> bool:
    return roles.says_mask(name) and roles.MASKS.issuperset(roles.read(name).rest)


def label(root: Folder, entries: list[Entry], layout: Layout, *, resplit: bool) -> Reading:
    """With `resplit`, lists or the files' names may give the split too."""
    trained, doubt = [e for e in entries if e.trains], layout.class_depth != "any"
    classes = {entry.class_name for entry in trained}
    if doubt:
        classes = {splits.name_of_class(tuple(name.split("/"))) for name in classes}
    needed = len(classes) == 1 or bool(layout.stated_label)
    found, faults = _describing(root, layout, needed=needed) if needed or doubt else ([], {})
    labels = _labels(found, strict=needed)
    # A .txt file may be any text.
    if needed and not labels and (why := [faults[f] for f in faults if f.suffix != ".txt"]):
        raise UserError(why[0])
    by_list = classes == {""} or bool(layout.stated_label) or (needed and bool(labels))

    kept: list[Entry] = []
    loose: list[Entry] = []
    for entry in entries:
        name = labels.get(entry.path, "") if by_list or not entry.class_name else entry.class_name
        named = entry if name == entry.class_name else entry._replace(class_name=name)
        (kept if name else loose).append(named)
    if not any(e.trains for e in kept):
        raise UserError(
            f"Found no class folders of images in {root.path}, and no list of their labels. "
            f"Expected {Path(root.path, 'CLASS', 'IMAGE.jpg')}, or a CSV file of paths and labels. "
            + next(iter(faults.values()), "")
        )
    if resplit and layout.split_column != "none" and all(e.trains for e in kept):
        kept = _split_by_lists(kept, found, layout)
        if doubt and layout.doubts_split and all(e.trains for e in kept):
            kept = split_by_names(kept)
    for table, _, unmatched in found:
        if unmatched and (by_list or unmatched[0].split):
            warn(
                f"Rows of {table.file} that match no single image: {len(unmatched):,}, "
                f"such as {unmatched[0].id}."
            )
    return Reading(root, kept, loose, by_list, found, faults)


def _labels(found: list[Description], *, strict: bool) -> dict[str, str]:
    labels: dict[str, str] = {}
    for table, rows, _ in found:
        for path, entry in rows.items():
            name = entry.class_name
            if name and labels.setdefault(path, name) != name and strict:
                raise UserError(
                    f"{table.file} gives {entry.id} another label than an earlier list. "
                    "Name the lists to use with data.train_path and data.test_path."
                )
    return labels


def _split_by_lists(entries: list[Entry], found: list[Description], layout: Layout) -> list[Entry]:
    split_of: dict[str, str] = {}
    by_role: dict[str, dict[frozenset[str], Path]] = {}
    for table, rows, _ in found:
        for path, entry in rows.items():
            if entry.split and not (entry.trains and path in split_of):
                split_of[path] = entry.split
        for role in {roles.read(entry.split).role for entry in rows.values()} - {""}:
            by_role.setdefault(role, {})[frozenset(rows)] = table.file
    for files in by_role.values():
        if len({file.stem for file in files.values()}) > 1:
            layout.refuse(
                f"{names_of(files.values())} are different lists for training or testing. "
                f"Choose among them. {STATE_THEM}."
            )
    unlisted = [entry.path for entry in entries if entry.path not in split_of]
    if split_of and unlisted:
        layout.refuse(
            f"Images that none of the lists {names_of(each.table.file for each in found)} gives a "
            f"split: {len(unlisted):,}, such as {unlisted[0]}. {STATE_THEM}. With data.test_path "
            "alone, all other images are trained on."
        )
    return [e._replace(split=split_of.get(e.path, e.split)) for e in entries]


def split_by_names(entries: list[Entry]) -> list[Entry]:
    """By names such as `train_1.jpg` and `test_1.jpg`, if every class has test images so named."""

    def role(entry: Entry) -> str:
        own, stem = roles.words(entry.class_name), entry.id.rpartition("/")[2]
        return roles.read(" ".join(w for w in roles.words(stem) if w not in own)).role

    named = [entry._replace(split=role(entry)) for entry in entries]
    trained, tested = ({e.class_name for e in named if e.trains == side} for side in (True, False))
    return named if trained == tested else entries


def _describing(
    root: Folder, layout: Layout, *, needed: bool
) -> tuple[list[Description], dict[Path, str]]:
    """The lists near `root` that are about its images, and why others could not be read."""
    found, faults, index = [], {}, None
    for file in (file for files in _near(root) if len(files) <= _MOST_LISTS for file in files):
        if layout.as_released and file.suffix == ".json":
            continue
        start = file.parent
        if layout.image_root:
            start = _image_root(layout.image_root, file, Path(root.path))
        try:
            table = spreadsheets.read(file, layout, needs_labels=needed)
            listed = list(spreadsheets.entries(table, start, layout))
        except UserError as fault:
            faults[file] = str(fault)
            continue
        index, role = index or Index(root, exact=layout.as_released), roles.of_file(file)
        rows = [entry._replace(split=entry.split or role) for entry in listed]
        files = [index.find(entry) for entry in rows]
        matched = {path: entry for entry, path in zip(rows, files, strict=True) if path}
        if 2 * len(matched) > len(rows):
            unmatched = [entry for entry, path in zip(rows, files, strict=True) if not path]
            found.append(Description(table, matched, unmatched))
    return found, faults


def _near(folder: Folder, depth: int = 2) -> Iterator[list[Path]]:
    """Folder by folder, the files that could be lists. Wrappers do not count towards the depth."""
    # A competition's sample submission has the right ids, and made-up labels.
    names = (name for name in folder.others if not _SUBMISSION.search(name))
    yield [Path(folder.path, name) for name in names if tree.is_list_name(name)]
    for child in (*folder.children, *folder.bare) if depth else ():
        yield from _near(child, depth - (len(folder.children) > 1 or child in folder.bare))


def names_of(files: Iterable[Path]) -> str:
    return " and ".join([file.name for file in files][:3])


def _key(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name
