"""Giving image files their classes and splits, from their folders or from the lists beside them."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fscil_jax.core.errors import UserError
from fscil_jax.data.sources import accounting, lists, roles, splits
from fscil_jax.data.sources.accounting import STATE_THEM
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import Layout
from fscil_jax.data.sources.lists import Description
from fscil_jax.data.sources.spreadsheets import Table
from fscil_jax.data.sources.tree import Folder


class Labelled(NamedTuple):
    """The images that have a class, the `loose` others, and the lists, read or not."""

    entries: list[Entry]
    loose: list[Entry]
    by_list: bool
    lists: list[Description]
    faults: dict[Path, str]

    @property
    def source(self) -> str:
        files = (each.table.file for each in self.lists)
        return f"labels from {_names(files)}" if self.by_list else "class folders"


def label(root: Folder, entries: list[Entry], layout: Layout, *, resplit: bool) -> Labelled:
    """With `resplit`, lists or the files' names may give the split too."""
    trained, doubt = [e for e in entries if e.trains], layout.class_depth != "any"
    classes = {entry.class_name for entry in trained}
    if doubt:
        classes = {splits.name_of_class(tuple(name.split("/"))) for name in classes}
    needed = len(classes) == 1 or bool(layout.stated_label)
    found, faults = lists.describing(root, layout, needed=needed) if needed or doubt else ([], {})
    labels = _labels(found, strict=needed)
    # A .txt file may be any text.
    if needed and not labels and (why := [faults[f] for f in faults if f.suffix != ".txt"]):
        raise UserError(why[0])
    by_list = classes == {""} or bool(layout.stated_label) or (needed and bool(labels))
    if not (by_list or layout.as_released or layout.label_column):
        class_of = {entry.path: entry.class_name for entry in trained}
        for table, rows, _ in found:
            _compare(table, [(class_of.get(path, ""), row) for path, row in rows.items()])

    kept: list[Entry] = []
    loose: list[Entry] = []
    for entry in entries:
        name = labels.get(entry.path, "") if by_list or not entry.class_name else entry.class_name
        (kept if name else loose).append(entry._replace(class_name=name))
    if not any(e.trains for e in kept):
        raise UserError(
            f"Found no class folders of images in {root.path}, and no list of their labels. "
            f"Expected {Path(root.path, 'CLASS', 'IMAGE.jpg')}, or a CSV file of paths and labels. "
            + next(iter(faults.values()), "")
        )
    if resplit and layout.split_column != "none" and all(e.trains for e in kept):
        kept = _split_by_lists(kept, found, layout)
        if layout.doubts_names and all(e.trains for e in kept):
            kept = split_by_names(kept)
    return Labelled(kept, loose, by_list, found, faults)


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


def check_labels(table: Table, entries: list[Entry], layout: Layout) -> None:
    """A column that no heading calls the label is one only if the folders agree."""
    if not (table.header or layout.label_column or layout.as_released):
        pairs = ((Path(entry.path).parent.name, entry) for entry in entries)
        _compare(table, [(p, e) for p, e in pairs if not (roles.is_filler(p) or roles.plain(p))])


def _compare(table: Table, rows: list[tuple[str, Entry]]) -> None:
    """Of a list's labels and the images' folders, either could be the classes if they differ."""
    pairs = {(folder, row.class_name) for folder, row in rows if folder}
    counts = Counter(folder for folder, _ in pairs)
    # Folders such as part_1 and part_2 may only divide a download.
    stems = {re.sub(r"\d+", "", folder) for folder in counts}
    parts = len(stems) == 1 and any(stems) and table.unread() and "label" not in table.columns
    if len(counts) > 1 and (len(pairs) > len(counts) or parts):
        raise UserError(
            f"A folder such as {counts.most_common(1)[0][0]} holds several of the classes in "
            f"{table.file}. Set data.label_column to that list's heading or column number, or to "
            "none if the folders are the classes."
        )


def _split_by_lists(entries: list[Entry], found: list[Description], layout: Layout) -> list[Entry]:
    split_of: dict[str, str] = {}
    by_role: dict[str, dict[frozenset[str], Path]] = {}
    for table, rows, _ in found:
        for path, entry in rows.items():
            if entry.split and not (entry.trains and path in split_of):
                split_of[path] = entry.split
        for role in {roles.read(entry.split).role for entry in rows.values()} - {""}:
            by_role.setdefault(role, {})[frozenset(rows)] = table.file
    for files in () if layout.as_released else by_role.values():
        if len({file.stem for file in files.values()}) > 1:
            raise UserError(
                f"{_names(files.values())} are different lists for training or testing. "
                f"Choose among them. {STATE_THEM}."
            )
    unlisted = [entry.path for entry in entries if entry.path not in split_of]
    if split_of and unlisted and not layout.as_released:
        raise UserError(
            f"Images that none of the lists {_names(each.table.file for each in found)} gives a "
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


def check_lists(found: list[Description], train: list[Entry], *, drawing: bool) -> None:
    """That the lists which were read leave no doubt about the images to train on."""
    class_of = {entry.path: entry.class_name for entry in train}
    sizes, stems = Counter(class_of.values()), {Path(path).stem for path in class_of if found}
    listed_split = {path for each in found for path, row in each.rows.items() if row.split}
    for table, rows, unmatched in found:
        own = {path: row for path, row in rows.items() if path in class_of}
        held = [row for row in own.values() if not row.trains]
        held += [row for row in unmatched if not row.trains and Path(row.id).stem in stems]
        if held:
            raise UserError(
                f"{table.file} marks {held[0].id} as not for training, but an image of that name "
                f"would be trained on. {STATE_THEM}. {accounting.to_ignore(table.file)}"
            )
        partial = len(own) < sum(sizes[name] for name in {class_of[path] for path in own})
        hinted = roles.may_hold_out(table.file.stem) and not listed_split.issuperset(own)
        if (drawing and partial) or (hinted and (drawing or partial)):
            raise UserError(
                f"{table.file} singles out some images, so it may state a split. "
                f"{STATE_THEM}. {accounting.to_ignore(table.file)}"
            )
        for heading, at in table.unread().items():
            if own and not drawing and "split" not in table.columns and roles.may_hold_out(heading):
                accounting.check_column(heading, table.column(at), table.column(0), table.file)
        if drawing and own:
            check_columns(table)


def check_columns(table: Table) -> None:
    at = table.columns.get("label")
    folders = (re.split(r"[/\\]", path)[-2:-1] for path in table.column(table.columns["path"]))
    labels = list(map(str, folders)) if at is None else table.column(at)
    for heading, other in table.unread().items():
        accounting.check_column(heading, table.column(other), labels, table.file)


def _names(files: Iterable[Path]) -> str:
    return " and ".join([file.name for file in files][:3])
