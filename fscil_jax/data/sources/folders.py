"""Image files: their splits from `splits`, and their classes from folders or from `lists`."""

import os
from collections.abc import Iterable
from pathlib import Path

from fscil_jax.console import warn
from fscil_jax.data.dataset import Dataset
from fscil_jax.data.sources import lists, roles, splits, tree
from fscil_jax.data.sources.entries import Entry, assemble, by_split
from fscil_jax.data.sources.layout import Layout
from fscil_jax.data.sources.splits import Split
from fscil_jax.data.sources.tree import Folder
from fscil_jax.errors import UserError


def read(path: Path, layout: Layout) -> Dataset:
    root = tree.scan_images(path)
    found = splits.find(root, doubt=layout.class_depth == "auto")
    entries = (
        _within_classes(root, found, layout)
        if len(found) > 1
        else _above_classes(root, found, layout)
    )
    entries, source = _labelled(root, entries, layout)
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


def read_stated(train: Path, test: Path | None, layout: Layout) -> Dataset:
    """Each is a folder or a list, all of whose images have that role."""

    def part(path: Path, prefix: str) -> list[Entry]:
        if path.is_file():
            return lists.read(path, layout)
        root = tree.scan_images(path)
        return _labelled(
            root, in_folder(splits.contents(root), layout, prefix), layout, resplit=False
        )[0]

    trained, tested = part(train, "train/" * bool(test)), test and part(test, "test/")
    if held := sum(roles.read(e.split).role not in ("", "train") for e in trained) * (
        not layout.split_column
    ):
        raise UserError(
            f"{train} marks {held:,} images as not for training. "
            "Name it as data.path, or set data.split_column=none."
        )
    inside = f"{test}{os.sep}"
    trained = [entry for entry in trained if not entry.path.startswith(inside)] or trained
    return assemble(trained, tested or None, "the stated paths")


def in_folder(root: Folder, layout: Layout, id_prefix: str = "", split: str = "") -> list[Entry]:
    """Every image below `root`. Its class is the path of the folder that holds it."""
    depth, entries = layout.class_depth if isinstance(layout.class_depth, int) else None, []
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
    depth, entries = layout.class_depth if isinstance(layout.class_depth, int) else None, []
    outer: dict[Folder, tuple[tuple[str, ...], str]] = {root: ((), "")}
    for parts, folder in root.walk():
        if folder in inner or (parts and roles.plain(folder.name) not in ("", "train")):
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


def _labelled(
    root: Folder, entries: list[Entry], layout: Layout, *, resplit: bool = True
) -> tuple[list[Entry], str]:
    """Those that have a class, by their folder or by a list; and which of the two it is."""
    trained = [entry for entry in entries if roles.read(entry.split).role in ("", "train")]
    classes = {
        splits.name_of_class(tuple(name.split("/"))) for name in {e.class_name for e in trained}
    }
    if layout.class_depth != "auto":
        classes = {entry.class_name for entry in trained}
    needed = len(classes) == 1 or bool(layout.label_column)
    said, files = (
        lists.describing(root, layout, needed=needed)
        if needed or layout.class_depth == "auto"
        else ({}, [])
    )
    names = " and ".join(file.name for file in files[:3])
    by_list = (
        classes == {""}
        or bool(layout.label_column)
        or (needed and any(entry.class_name for entry in said.values()))
    )
    if not by_list:
        _refuse_other_labels(trained, said, names)

    def label(entry: Entry) -> str:
        if entry.class_name and not by_list:
            return entry.class_name
        return said[entry.path].class_name if entry.path in said else ""

    kept = [entry._replace(class_name=name) for entry in entries if (name := label(entry))]
    if not any(roles.read(entry.split).role in ("", "train") for entry in kept):
        raise UserError(
            f"Found no class folders of images in {root.path}, and no list of their labels. "
            "Expected "
            f"{Path(root.path, 'CLASS', 'IMAGE.jpg')}, or a CSV file of paths and labels."
        )
    if loose := len(entries) - len(kept):
        first = next(entry.path for entry in entries if not label(entry))
        warn(f"Ignoring {loose:,} images that have no class, such as {first}.")
    if (
        resplit
        and layout.split_column != "none"
        and all(roles.read(e.split).role in ("", "train") for e in kept)
    ):
        kept = [e._replace(split=said[e.path].split) if e.path in said else e for e in kept]
    return kept, f"labels from {names}" if by_list else "class folders"


def _refuse_other_labels(entries: list[Entry], said: dict[str, Entry], names: str) -> None:
    label_of: dict[str, str] = {}
    for entry in entries:
        label = said[entry.path].class_name if entry.path in said else ""
        if label and entry.class_name and label_of.setdefault(entry.class_name, label) != label:
            raise UserError(
                f"The folder {entry.class_name} holds several of the classes in {names}. Name that "
                "list as data.path, or set data.class_depth=any to take the folders as the classes."
            )
