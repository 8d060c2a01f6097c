"""Folders, images and columns that were taken for classes, and may be something else."""

import glob
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from fscil_jax.core.errors import UserError
from fscil_jax.data.sources import roles
from fscil_jax.data.sources.entries import Entry
from fscil_jax.data.sources.layout import OR_CLASSES, STATE_THEM, to_ignore
from fscil_jax.data.sources.spreadsheets import Table
from fscil_jax.data.sources.tree import Folder

COVERS = re.compile(r"(folder|cover|albumart.*)\.\w+", re.IGNORECASE)

_MISSING = frozenset(("nan", "null", "n/a", "#n/a", "<na>"))
_ENOUGH_ROWS = 20  # To tell that labels do not repeat.


def check_labels(table: Table, rows: list[tuple[str, Entry]], *, used: bool) -> None:
    """`rows` each have their image's folder. Are the labels, whether `used` or not, classes?"""
    pairs = {(folder, row.class_name) for folder, row in rows if folder}
    counts = Counter(folder for folder, _ in pairs)
    # Folders such as part_1 and part_2 may only divide a download.
    stems = {re.sub(r"\d+", "", folder) for folder in counts}
    parts = len(stems) == 1 and any(stems) and table.unread() and "label" not in table.columns
    if len(counts) > 1 and not (used and table.header) and (len(pairs) > len(counts) or parts):
        raise UserError(
            f"A folder such as {counts.most_common(1)[0][0]} holds several of the classes in "
            f"{table.file}. Set data.label_column to that list's heading or column number, or to "
            "none if the folders are the classes."
        )
    if used and "label" in table.columns and (why := _unlike_labels(table, len(counts) > 1)):
        raise UserError(
            f"Column {table.columns['label'] + 1} of {table.file} would give the classes, but "
            f"{why}. Mend it, or set data.label_column to the labels' heading or number."
        )


def _unlike_labels(table: Table, like_the_folders: bool) -> str | None:
    labels = table.column(table.columns["label"])
    kinds = dict.fromkeys(labels)
    if missing := [label for label in kinds if label.lower() in _MISSING]:
        return f"{missing[0]!r} in it looks like a missing value"
    if table.header or like_the_folders:
        return None
    if fractions := [label for label in kinds if re.fullmatch(r"-?\d*\.\d*[1-9]\d*", label)]:
        return f"it has fractions, such as {fractions[0]}"
    if _ENOUGH_ROWS <= len(labels) < 1.1 * len(kinds) and not roles.may_hold_out(table.file.stem):
        return "its values hardly repeat"
    for heading, at in table.unread().items() if all(map(str.isdecimal, kinds)) else ():
        others = table.column(at)
        words = len(set(others)) <= len(others) / 2 and all(map(roles.words, set(others)))
        if words and len(set(zip(labels, others, strict=True))) > len(kinds):
            return f"it has numbers, and column {heading} has names that they do not stand for"
    return None


def check_folders(trained: Folder) -> None:
    """Folders that would be classes, and look like splits."""
    leaves = {parts for parts, folder in trained.walk() if parts and folder.images}
    plain_names = {
        roles.read(parts[-1]).rest for parts in leaves if not roles.may_hold_out(parts[-1])
    }
    for parts, folder in trained.walk():
        role, rest = roles.read(folder.name)
        rest = tuple(word for word in rest if not (roles.may_hold_out(word) or word == "out"))
        unlike_a_class = not rest or rest in plain_names or (role and folder.children)
        if parts and roles.may_hold_out(folder.name) and unlike_a_class:
            raise UserError(
                f"{folder.path} looks like test images, but lies among those to train on. "
                f"{STATE_THEM}, {OR_CLASSES}"
            )
    spellings: dict[str, str] = {}
    for name in sorted(map("/".join, leaves)):
        # Letters and syllables may differ in their case alone.
        key = name.strip().casefold() if len(name.rpartition("/")[2]) > 2 else name.strip()
        if spellings.setdefault(key, name) != name:
            raise UserError(
                f"{trained.path} has both {spellings[key]!r} and {name!r}. Merge them, {OR_CLASSES}"
            )
    by_parent: dict[tuple[str, ...], set[str]] = {}
    for parts in sorted(leaves):
        last = max((at for at, part in enumerate(parts) if not roles.is_filler(part)), default=0)
        if not re.fullmatch(r"character\d\d", parts[last]):  # Omniglot's alphabets all have these.
            by_parent.setdefault(parts[:last], set()).add(parts[last].casefold())
    counts = Counter(name for names in by_parent.values() for name in names)
    for parent, names in by_parent.items():
        if len(shared := {name for name in names if counts[name] > 1}) > max(1, len(names) / 2):
            other = next(p for p, own in by_parent.items() if p != parent and own & shared)
            raise UserError(
                f"{Path(trained.path, *parent)} and {Path(trained.path, *other)} hold classes of "
                f"the same names, so they may be splits. {STATE_THEM}, {OR_CLASSES}"
            )


def check_nesting(trained: Folder) -> None:
    """Folders that could be classes of their own, or parts of one, or neither."""
    for parts, folder in trained.walk():
        others = [c for c in folder.children if not (c.images and c.name.lower() == "images")]
        if 0 < len(others) < len(folder.children):
            raise UserError(
                f"{others[0].path} lies beside a folder named images, so it may be no class. "
                f"Set data.class_depth=any if it is one. {to_ignore(others[0].path)}"
            )
        if parts and folder.children and not all(map(COVERS.fullmatch, folder.images)):
            raise UserError(
                f"{folder.path} has images and also folders, such as {folder.children[0].name}. "
                f"Set data.class_depth={len(parts)} to make it one class, or data.class_depth=any "
                f"to make each a class. {to_ignore(folder.children[0].path)}"
            )


def _unmasked(name: str) -> list[str]:
    """Its words and numbers, but for those such as `mask` and `images`."""
    words = [w for w in roles.words(name) if not (w in roles.MASKS or roles.is_filler(w))]
    return words + re.findall(r"\d+", name)


def check_masks(entries: Collection[Entry]) -> None:
    """An image whose path is another's, but for a word such as `mask`, is no photo."""

    def key(entry: Entry, levels_up: int) -> tuple[object, ...]:
        *folders, name = Path(entry.path).parts
        words = (w for part in folders[: max(0, len(folders) - levels_up)] for w in _unmasked(part))
        return *dict.fromkeys(words), *_unmasked(name.rpartition(".")[0])

    marked = dict.fromkeys(e for e in entries if any(map(roles.says_mask, e.id.split("/"))))
    photos = {key(entry, 0): entry for entry in entries if marked and entry not in marked}
    # Names that are unique across several classes tell an image wherever it lies.
    by_name = {key(entry, len(entry.path)): entry for entry in photos.values()}
    if len(by_name) == len(photos) and len({entry.class_name for entry in photos.values()}) > 1:
        photos |= by_name
    for entry in marked:
        # Inside a class's folder, the folder of masks may be named for anything: `lung masks`.
        keys = (key(entry, levels) for levels in (0, 1, len(entry.path)))
        if photo := next(filter(None, map(photos.get, keys)), None):
            part = next(filter(roles.says_mask, entry.id.split("/")))
            raise UserError(
                f"{entry.path} looks like a mask of {photo.path}. Leave masks out with a pattern, "
                f"such as data.ignore='{re.sub(r'[0-9,]+', '*', glob.escape(part))}', {OR_CLASSES}"
            )
