"""Image files: their splits from `splits`, and their classes from folders or from `lists`."""

import os
from collections.abc import Iterable
from pathlib import Path

from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Dataset
from fscil_jax.data.sources import accounting, labelling, lists, roles, splits, tree
from fscil_jax.data.sources.columns import is_image_name
from fscil_jax.data.sources.entries import Entry, assemble, by_split, unwrapped
from fscil_jax.data.sources.layout import Layout, names_in
from fscil_jax.data.sources.splits import Split
from fscil_jax.data.sources.spreadsheets import Table
from fscil_jax.data.sources.tree import Folder

_MASKS = ("masks", "segmentations", "annotations")


def read(root: Folder, layout: Layout, *, for_run: bool) -> Dataset:
    others = list(root.other_files(hidden=True))
    if layout.class_depth == "auto" or layout.doubts_names:
        _drop_masks(root)
    found = splits.find(root, doubt=layout.class_depth != "any")
    if layout.class_depth == "any" and len(found) == 1 and not splits.has_classes(found[0].train):
        found = []
    within_classes = len(found) > 1
    entries = (_within_classes if within_classes else _above_classes)(root, found, layout)
    labelled = labelling.label(root, entries, layout, resplit=True)
    train, test = by_split(labelled.entries, root.path)
    trained = [splits.contents(split.train) for split in found] or [root]
    doubtful = [own for own, split in zip(trained, found, strict=False) if not split.confirmed]
    _check_folders(trained, doubtful if found else trained, train, labelled, layout, for_run)
    if layout.doubts_split:
        _check_split(root, others, train, labelled, drawing=for_run and test is None)
    source = labelled.source
    if within_classes:
        source += ", each with its own splits"
    elif test:
        source += f", testing on {test[0].split}"
    return _assembled(train, test, source, layout)


def read_list(file: Path, layout: Layout, *, for_run: bool) -> Dataset:
    table, entries = lists.read(file, layout)
    labelling.check_labels(table, entries, layout)
    if not any(entry.split for entry in entries) and not layout.split_column:
        words = [next(filter(roles.plain, entry.id.split("/")[:-1]), "") for entry in entries]
        if all(words) and len(set(map(roles.plain, words))) > 1:  # Its paths say the split.
            entries = [e._replace(split=word) for e, word in zip(entries, words, strict=True)]
        elif layout.doubts_split:
            entries = labelling.split_by_names(entries)
    train, test = by_split(entries, file)
    if for_run and test is None and layout.doubts_split:
        _check_list(table, train, layout)
    return assemble(train, test, f"the list {file.name}")


def read_stated(
    train: Path, test: Path | None, layout: Layout, within: Path | None, *, find_train: bool
) -> Dataset:
    """Each is a folder or a list, all of whose images have that role. `within` is `data.path`.

    With `find_train`, `train` is only the place in which to look for the training images.
    """

    def part(path: Path, prefix: str, *, training: bool) -> list[Entry]:
        doubt = training and layout.doubts_split
        if path.is_file():
            table, entries = lists.read(path, layout, within)
            labelling.check_labels(table, entries, layout)
            if doubt and not test and all(entry.trains for entry in entries):
                _check_list(table, entries, layout)
            return entries
        root = own = tree.with_images(tree.scan(path, names_in(layout.ignore)))
        others = list(root.other_files(hidden=True))
        if layout.doubts_names:
            _drop_masks(root)
        if training and find_train:
            own = splits.beside(root, str(test), doubt=layout.class_depth != "any")
        for _, folder in own.walk() if training and layout.doubts_names else ():
            folder.children = [child for child in folder.children if child.path != str(test)]
        entries = in_folder(own := splits.contents(own), layout, prefix)
        labelled = labelling.label(root, entries, layout, resplit=False)
        _check_folders([own], [own] if training else [], labelled.entries, labelled, layout, True)
        # A stated list of test images settles which they are.
        if doubt and not (test and test.is_file()):
            _check_split(root, others, labelled.entries, labelled, drawing=not test)
        return labelled.entries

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


def _check_folders(
    trained: list[Folder],
    doubtful: list[Folder],
    train: list[Entry],
    labelled: labelling.Labelled,
    layout: Layout,
    for_run: bool,
) -> None:
    """That the folders and images are what they were taken for. `doubtful` ones may hide splits."""
    if layout.doubts_names:
        for folder in doubtful:
            accounting.check_folders(folder)
        accounting.check_masks(train)
    for folder in () if layout.as_released else trained:
        if layout.class_depth == "auto" and not labelled.by_list:
            accounting.check_nesting(folder)
        if for_run:
            accounting.check_left_out(folder)
    if for_run and layout.doubts_names:
        accounting.check_unlabelled(labelled.loose)
    if loose := labelled.loose:
        warn(f"Ignoring {len(loose):,} images that have no class, such as {loose[0].path}.")


def _check_split(
    root: Folder,
    others: list[Path],
    train: list[Entry],
    labelled: labelling.Labelled,
    *,
    drawing: bool,
) -> None:
    """That nothing under `root` marks an image of `train` as one to test on."""
    labelling.check_lists(labelled.lists, train, drawing=drawing)
    read = {each.table.file for each in labelled.lists}
    if unread := [file for file in others if file not in read]:
        accounting.check_files(
            unread, train, lists.Index(root), drawing=drawing, faults=labelled.faults
        )
    listed = {path for each in labelled.lists for path, row in each.rows.items() if row.split}
    accounting.check_names([entry for entry in train if drawing or entry.path not in listed])


def _check_list(table: Table, entries: list[Entry], layout: Layout) -> None:
    """Before a split is drawn from one list: its columns, its paths, and the files beside it."""
    labelling.check_columns(table)
    accounting.check_names([e._replace(path=e.id.replace("/", " ")) for e in entries])
    beside = [
        file
        for file in sorted(table.file.parent.iterdir())
        if file.is_file() and file != table.file and not is_image_name(file.name)
        if not tree.matches(file, names_in(layout.ignore))
    ]
    places = (entry.path.rpartition(os.sep) for entry in entries)
    listed = Folder("", children=[Folder(place, [name]) for place, _, name in places])
    accounting.check_files(beside, entries, lists.Index(listed), drawing=False)


def in_folder(root: Folder, layout: Layout, id_prefix: str = "", split: str = "") -> list[Entry]:
    """Every image below `root`. Its class is the path of the folder that holds it."""
    depth, entries = layout.stated_depth, []
    for parts, folder in root.walk():
        name, place = "/".join(parts[:depth]), id_prefix + "".join(f"{part}/" for part in parts)
        entries += [
            Entry(f"{folder.path}{os.sep}{file}", name, place + file, split)
            for file in folder.images
        ]
    return entries


def _drop_masks(root: Folder) -> None:
    dropped = []
    for _, folder in root.walk():
        if any(child.name.lower() == "images" for child in folder.children):
            dropped += (masks := [c for c in folder.children if c.name.lower() in _MASKS])
            folder.children = [child for child in folder.children if child not in masks]
    if dropped:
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
    odd = []
    for split in found:
        seen = {""}
        for child in sorted(split.parent.children, key=lambda c: roles.preference(c.name)):
            if roles.read(child.name).role in seen:
                odd.append(child.path)
            if not layout.as_released:
                seen.add(roles.read(child.name).role)
    if odd:
        raise UserError(
            f"{odd[0]} lies beside a class's train and test folders. "
            f"Rename it to train, val or test. {accounting.to_ignore(odd[0])}"
        )
    depth, entries = layout.stated_depth, []
    outer: dict[Folder, tuple[tuple[str, ...], str]] = {root: ((), "")}
    for parts, folder in root.walk():
        named = len(parts) > 1 and roles.read(folder.name).role and not folder.children
        if folder in inner or named or (parts and roles.plain(folder.name) not in ("", "train")):
            outer[folder] = parts[:-1], roles.read(folder.name).role
        names, role = outer[folder]
        outer |= {
            child: (names if role else (*parts, child.name), role) for child in folder.children
        }
        entries += [
            Entry(
                f"{folder.path}{os.sep}{file}",
                "/".join(names[:depth]),
                "/".join((*parts, file)),
                role,
            )
            for file in folder.images
        ]
    return entries
