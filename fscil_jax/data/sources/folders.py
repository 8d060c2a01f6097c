"""Image files: their splits from `splits`, and their classes from folders or from `lists`."""

import os
from collections.abc import Iterable
from pathlib import Path

from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Dataset
from fscil_jax.data.sources import accounting, lists, roles, splits, tree
from fscil_jax.data.sources.entries import Entry, assemble, by_split, unwrapped
from fscil_jax.data.sources.layout import Layout, names_in, to_ignore
from fscil_jax.data.sources.splits import Split
from fscil_jax.data.sources.tree import Folder

_MASKS = ("masks", "segmentations", "annotations")


def read(root: Folder, layout: Layout, *, for_run: bool) -> Dataset:
    if layout.class_depth == "auto" or _doubts_folders(layout):
        _drop_masks(root)
    found = splits.find(root, doubt=layout.class_depth != "any")
    if layout.class_depth == "any" and len(found) == 1 and not splits.has_classes(found[0].train):
        found = []
    within_classes = len(found) > 1
    entries = (_within_classes if within_classes else _above_classes)(root, found, layout)
    reading = lists.label(root, entries, layout, resplit=True)
    train, test = by_split(reading.entries, root.path)
    accounting.check_folder(
        reading,
        layout,
        trained=[splits.contents(split.train) for split in found] or [root],
        doubtful=[splits.contents(s.train) for s in found if not s.confirmed] if found else [root],
        tested=[folder for split in found for folder in split.tests[:1]],
        for_run=for_run,
        drawing=for_run and test is None,
    )
    how = "class folders"
    if reading.by_list:
        how = f"labels from {lists.names_of(each.table.file for each in reading.lists)}"
    if within_classes:
        how += ", each with its own splits"
    elif test:
        how += f", testing on {test[0].split}"
    return _assembled(train, test, how, layout)


def read_list(file: Path, layout: Layout, *, for_run: bool) -> Dataset:
    table, entries = lists.read(file, layout)
    if not any(entry.split for entry in entries) and not layout.split_column:
        words = [next(filter(roles.plain, entry.id.split("/")[:-1]), "") for entry in entries]
        if all(words) and len(set(map(roles.plain, words))) > 1:  # Its paths say the split.
            entries = [e._replace(split=word) for e, word in zip(entries, words, strict=True)]
        elif layout.doubts_split:
            entries = lists.split_by_names(entries)
    train, test = by_split(entries, file)
    accounting.check_list(table, entries, layout, drawing=for_run and test is None)
    return assemble(train, test, f"the list {file.name}")


def read_stated(
    train: Path, test: Path | None, layout: Layout, within: Path | None, *, find_train: bool
) -> Dataset:
    """Each is a folder or a list, all of whose images have that role. `within` is `data.path`.

    With `find_train`, `train` is only the place in which to look for the training images.
    """

    def part(path: Path, prefix: str, *, training: bool) -> list[Entry]:
        if path.is_file():
            table, entries = lists.read(path, layout, within)
            drawing = not test and all(entry.trains for entry in entries)
            accounting.check_list(table, entries, layout, drawing=drawing)
            return entries
        root = own = tree.with_images(tree.scan(path, names_in(layout.ignore)))
        if training and find_train:
            own = splits.beside(root, str(test), doubt=layout.class_depth != "any")
        if _doubts_folders(layout):
            _drop_masks(root)
            own.set_aside(lambda _, folder: folder.path == str(test))
        own = splits.contents(own)
        reading = lists.label(root, in_folder(own, layout, prefix), layout, resplit=False)
        accounting.check_folder(
            reading,
            layout,
            trained=[own] if training else [],
            doubtful=[own] if training else [],
            tested=[] if training else [own],
            drawing=not test,
            settled=not training or bool(test and test.is_file()),
        )
        return reading.entries

    trained = part(train, "train/" if test else "", training=True)
    tested = test and part(test, "test/", training=False)
    if test and not tested:
        raise UserError(f"{test} lists no images.")
    held = sum(not entry.trains for entry in trained)
    if held and layout.split_column != "none":
        raise UserError(
            f"{train} marks {held:,} images as not for training. "
            "Name it as data.path, or set data.split_column=none."
        )
    inside = f"{test}{os.sep}"
    trained = [entry for entry in trained if not entry.path.startswith(inside)] or trained
    if train.is_file():
        return assemble(trained, tested or None, "the stated paths")
    return _assembled(trained, tested or None, "the stated paths", layout)


def _assembled(train: list[Entry], test: list[Entry] | None, how: str, layout: Layout) -> Dataset:
    dataset = assemble(train, test, how)
    return dataset if layout.as_released else unwrapped(dataset)


def _doubts_folders(layout: Layout) -> bool:
    """Whether a folder at a stated place or depth may be something other than a class."""
    return not layout.as_released and layout.class_depth != "any"


def in_folder(root: Folder, layout: Layout, id_prefix: str = "", split: str = "") -> list[Entry]:
    """Every image below `root`. Its class is the path of the folder that holds it."""
    entries = []
    for parts, folder in root.walk():
        place = id_prefix + "".join(f"{part}/" for part in parts)
        entries += _entries(folder, parts[: layout.stated_depth], place, split)
    return entries


def _entries(folder: Folder, names: tuple[str, ...], id_prefix: str, split: str) -> list[Entry]:
    name, place = "/".join(names), f"{folder.path}{os.sep}"
    return [Entry(place + file, name, id_prefix + file, split) for file in folder.images]


def _drop_masks(root: Folder) -> None:
    def beside_images(parent: Folder, folder: Folder) -> bool:
        names = (child.name.lower() for child in parent.children)
        return folder.name.lower() in _MASKS and "images" in names

    if dropped := root.set_aside(beside_images):
        warn(f"Ignoring {len(dropped):,} folders of masks, such as {dropped[0].path}.")


def _above_classes(root: Folder, found: list[Split], layout: Layout) -> list[Entry]:
    if not found:
        return in_folder(root, layout)
    (split,) = found
    used = (split.train, *split.tests)
    if unused := [child.name for child in _beside(root, split.parent) if child not in used]:
        warn(f"Using the splits in {split.parent.path}, and not {', '.join(unused[:10])}.")
    entries = []
    for folder in used:
        prefix = "train/" if folder is split.train else "test/"
        marks = (prefix, folder.name) if split.tests else ()
        own = in_folder(splits.contents(folder), layout, *marks)
        entries += own if splits.has_classes(folder) else [e._replace(class_name="") for e in own]
    return entries


def _beside(root: Folder, parent: Folder) -> Iterable[Folder]:
    """The children of `parent`, and the folders off the way to it."""
    for child in root.children:
        on_the_way = f"{parent.path}{os.sep}".startswith(f"{child.path}{os.sep}")
        yield from _beside(child, parent) if on_the_way else [child]


def _within_classes(root: Folder, found: list[Split], layout: Layout) -> list[Entry]:
    inner = {folder for split in found for folder in (split.train, *split.tests)}
    for split in found:
        seen = {""}
        for child in sorted(split.parent.children, key=lambda c: roles.preference(c.name)):
            if (role := roles.read(child.name).role) in seen:
                layout.refuse(
                    f"{child.path} lies beside a class's train and test folders. "
                    f"Rename it to train, val or test. {to_ignore(child.path)}"
                )
            seen.add(role)
    depth, entries = layout.stated_depth, []
    outer: dict[Folder, tuple[tuple[str, ...], str]] = {root: ((), "")}
    for parts, folder in root.walk():
        named = len(parts) > 1 and roles.read(folder.name).role and not folder.children
        if folder in inner or named or (parts and roles.plain(folder.name) not in ("", "train")):
            outer[folder] = parts[:-1], roles.read(folder.name).role
        names, side = outer[folder]
        outer |= {c: (names if side else (*parts, c.name), side) for c in folder.children}
        entries += _entries(folder, names[:depth], "".join(f"{part}/" for part in parts), side)
    return entries
