"""Giving image files their classes and splits, from their folders or from the lists beside them."""

import re
from collections.abc import Iterable
from pathlib import Path

from fscil_jax.console import warn
from fscil_jax.data.sources import lists, roles, splits
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import Layout
from fscil_jax.data.sources.lists import Description
from fscil_jax.data.sources.tree import Folder
from fscil_jax.errors import UserError

_OR_FOLDERS = "or set data.class_depth=any to go by the folders alone."


def label(
    root: Folder, entries: list[Entry], layout: Layout, *, resplit: bool
) -> tuple[list[Entry], str]:
    """Those that have a class, and what gave it. With `resplit`, lists may give the split too."""
    trained, doubt = [e for e in entries if e.trains], layout.class_depth != "any"
    classes = {entry.class_name for entry in trained}
    if doubt:
        classes = {splits.name_of_class(tuple(name.split("/"))) for name in classes}
    needed = len(classes) == 1 or bool(layout.label_column)
    found = lists.describing(root, layout, needed=needed) if needed or doubt else []
    labels = _labels(found, strict=needed)
    by_list = classes == {""} or bool(layout.label_column) or (needed and bool(labels))
    if not by_list:
        for description in found:
            _compare(trained, description, classes)

    names = [
        labels.get(e.path, "") if by_list or not e.class_name else e.class_name for e in entries
    ]
    kept = [e._replace(class_name=name) for e, name in zip(entries, names, strict=True) if name]
    if not any(e.trains for e in kept):
        raise UserError(
            f"Found no class folders of images in {root.path}, and no list of their labels. "
            f"Expected {Path(root.path, 'CLASS', 'IMAGE.jpg')}, or a CSV file of paths and labels."
        )
    if loose := len(entries) - len(kept):
        warn(
            f"Ignoring {loose:,} images that have no class, such as "
            f"{entries[names.index('')].path}."
        )
    if (
        resplit
        and (needed or doubt)
        and layout.split_column != "none"
        and all(e.trains for e in kept)
    ):
        kept = _split_by_lists(root, kept, found, doubt=doubt and not any(e.split for e in entries))
    return (
        kept,
        f"labels from {_names(each.file for each in found)}" if by_list else "class folders",
    )


def _labels(found: list[Description], *, strict: bool) -> dict[str, str]:
    labels: dict[str, str] = {}
    for file, rows, _ in found:
        for path, entry in rows.items():
            if (
                entry.class_name
                and labels.setdefault(path, entry.class_name) != entry.class_name
                and strict
            ):
                raise UserError(
                    f"{file} gives {entry.id} another label than an earlier list. "
                    "Name the lists to use with data.train_path and data.test_path."
                )
    return labels


def _compare(trained: list[Entry], description: Description, classes: set[str]) -> None:
    """A list whose labels cut across the folders may have the true classes."""
    file, rows, headed = description
    pairs = {
        (e.class_name, rows[e.path].class_name) for e in trained if e.class_name and e.path in rows
    }
    folders = {folder for folder, _ in pairs}
    if len(folders) < 2 or (len(pairs) == len(folders) and all(name for _, name in pairs)):
        return
    if any(entry.split for entry in rows.values()) and not any(name for _, name in pairs):
        return  # It gives only the split.
    numbered_parts = len({re.sub(r"\d+", "", name) for name in classes}) == 1 and len(classes) <= 12
    if headed or (numbered_parts and "part" in min(classes).lower()):
        raise UserError(
            f"A folder such as {min(folders)} holds several of the classes in {file}. "
            f"Name that list's column with data.label_column, {_OR_FOLDERS}"
        )
    warn(f"The folders are the classes. If {file} has the true ones, set data.label_column.")


def _split_by_lists(
    root: Folder, entries: list[Entry], found: list[Description], *, doubt: bool
) -> list[Entry]:
    split_of: dict[str, str] = {}
    for description in found:
        for path, entry in description.rows.items():
            if entry.split and not (entry.trains and path in split_of):
                split_of[path] = entry.split
    for_training = [each for each in found if any(e.split and e.trains for e in each.rows.values())]
    if (
        len({frozenset(each.rows) for each in for_training}) > 1
        and len({each.file.stem for each in for_training}) > 1
    ):
        raise UserError(
            f"{_names(each.file for each in for_training)} are different lists for training. "
            f"Choose among them. {splits.STATE_THEM}."
        )
    if doubt:
        _refuse_unread_splits(root, found, split_of)
    return [e._replace(split=split_of.get(e.path, e.split)) for e in entries]


def _refuse_unread_splits(root: Folder, found: list[Description], split_of: dict[str, str]) -> None:
    read = {each.file for each in found}
    named = [file for files in lists.near(root) for file in files if roles.read(file.stem).role]
    tested = any(roles.read(split).role != "train" for split in split_of.values())
    if not tested and (
        unread := [f for f in named if f not in read and roles.read(f.stem).role != "train"]
    ):
        raise UserError(
            f"{unread[0]} may list test images, but could not be matched to the files. "
            f"{splits.STATE_THEM}, {_OR_FOLDERS}"
        )
    # Lists of one folder, under names that say nothing, each with images of its own.
    seen, undecided = set(split_of), []
    for file, rows, _ in found:
        if rows.keys() - seen and file.parent == found[0].file.parent:
            undecided.append(file)
        seen |= rows.keys()
    if len(undecided) + any(roles.read(split).role == "train" for split in split_of.values()) > 1:
        raise UserError(
            f"The lists {_names(sorted(read))} name different images, so they may be splits. "
            f"{splits.STATE_THEM}, {_OR_FOLDERS}"
        )


def _names(files: Iterable[Path]) -> str:
    return " and ".join([file.name for file in files][:3])
