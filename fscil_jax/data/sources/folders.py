"""Image files: their splits from `splits`, and their classes from folders or from `lists`."""

import os
from collections.abc import Iterable
from pathlib import Path

from fscil_jax.console import warn
from fscil_jax.data.dataset import Dataset
from fscil_jax.data.sources import labelling, lists, roles, splits, tree
from fscil_jax.data.sources.entries import Entry, assemble, by_split
from fscil_jax.data.sources.layout import Layout
from fscil_jax.data.sources.splits import Split
from fscil_jax.data.sources.tree import Folder
from fscil_jax.errors import UserError

_MASKS = ("masks", "segmentations", "annotations")


def read(path: Path, layout: Layout) -> Dataset:
    root = tree.scan_images(path)
    if layout.class_depth == "auto":
        _drop_masks(root)
    found = splits.find(root, doubt=layout.class_depth != "any")
    if layout.class_depth == "any" and len(found) == 1 and not splits.has_classes(found[0].train):
        found = []
    entries = (
        _within_classes(root, found, layout)
        if len(found) > 1
        else _above_classes(root, found, layout)
    )
    entries, source = labelling.label(root, entries, layout, resplit=True)
    train, test = by_split(entries, path)
    if len(found) > 1:
        source += ", each with its own splits"
    elif test:
        source += f", testing on {test[0].split}"
    return assemble(train, test, source)


def read_list(file: Path, layout: Layout) -> Dataset:
    entries = lists.read(file, layout)
    if not any(entry.split for entry in entries) and not layout.split_column:
        words = [next(filter(roles.plain, entry.id.split("/")[:-1]), "") for entry in entries]
        if all(words) and len(set(map(roles.plain, words))) > 1:  # Its paths say the split.
            entries = [e._replace(split=word) for e, word in zip(entries, words, strict=True)]
    return assemble(*by_split(entries, file), f"the list {file.name}")


def read_stated(train: Path, test: Path | None, layout: Layout, *, find_train: bool) -> Dataset:
    """Each is a folder or a list, all of whose images have that role.

    With `find_train`, `train` is only the place in which to look for the training images.
    """

    def part(path: Path, prefix: str, find: bool = False) -> list[Entry]:
        if path.is_file():
            return lists.read(path, layout)
        root = tree.scan_images(path)
        own = splits.beside(root, str(test), doubt=layout.class_depth != "any") if find else root
        entries = in_folder(splits.contents(own), layout, prefix)
        return labelling.label(root, entries, layout, resplit=False)[0]

    trained, tested = part(train, "train/" * bool(test), find_train), test and part(test, "test/")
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
    return assemble(trained, tested or None, "the stated paths")


def in_folder(root: Folder, layout: Layout, id_prefix: str = "", split: str = "") -> list[Entry]:
    """Every image below `root`. Its class is the path of the folder that holds it."""
    depth, entries = layout.stated_depth, []
    for parts, folder in root.walk():
        if parts and folder.images and folder.children and layout.class_depth == "auto":
            warn(
                f"{folder.path} has images and also folders, which become classes of their own. "
                f"To make it one class, set data.class_depth={len(parts)}."
            )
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
        tree.warn_of_other_files(root)
        return in_folder(root, layout)
    (split,) = found
    used = (split.train, *split.tests)
    if unused := [child.name for child in _beside(root, split.parent) if child not in used]:
        warn(f"Using the splits in {split.parent.path}, and not {', '.join(unused[:10])}.")
    entries = []
    for folder in used:
        tree.warn_of_other_files(folder)
        prefix = ("train/" if folder is split.train else "test/") * bool(split.tests)
        own = in_folder(splits.contents(folder), layout, prefix, folder.name * bool(split.tests))
        entries += own if splits.has_classes(folder) else [e._replace(class_name="") for e in own]
    return entries


def _beside(root: Folder, parent: Folder) -> Iterable[Folder]:
    """The children of `parent`, and the folders off the way to it."""
    for child in root.children:
        on_the_way = f"{parent.path}{os.sep}".startswith(f"{child.path}{os.sep}")
        yield from _beside(child, parent) if on_the_way else [child]


def _within_classes(root: Folder, found: list[Split], layout: Layout) -> list[Entry]:
    inner = {folder for split in found for folder in (split.train, *split.tests)}
    if odd := [
        c.path for split in found for c in split.parent.children if not roles.read(c.name).role
    ]:
        raise UserError(
            f"{odd[0]} lies beside a class's train and test folders. "
            "Rename it to train, val or test."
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
