"""Class folders: flat or nested, with or without a train/test split."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fscil_jax.console import warn
from fscil_jax.data.dataset import Dataset, Examples, Listed
from fscil_jax.data.images import EXTENSIONS
from fscil_jax.errors import UserError

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "eval")  # By preference.

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}


class Entry(NamedTuple):
    path: str
    class_name: str
    id: str


def read(root: Path) -> Dataset:
    folders = _subfolders(root)
    if len(folders) == 1 and holds_classes(_named(_subfolders(*folders.values()), TRAIN_NAMES)):
        return read(*folders.values())  # The wrapper folder that unpacking an archive leaves.
    train, test = _named(folders, TRAIN_NAMES), _named(folders, TEST_NAMES)
    if train is None or not holds_classes(train):  # A folder "train" of images is a class.
        return assemble(scan(root), None)
    unused = ", ".join(sorted(path.name for path in set(folders.values()) - {train, test}))
    if unused and not test:
        raise UserError(
            f"{root} has {train.name}, but no test folder among: {unused}. "
            f"Rename one to test, or name {train} itself."
        )
    if unused:
        warn(f"Using {train} and {test}, and not {unused}.")
    return (
        assemble(scan(train, "train/"), scan(test, "test/"))
        if test
        else assemble(scan(train), None)
    )


def scan(root: Path, id_prefix: str = "") -> list[Entry]:
    """Every image below `root`. Its class is the path of the folder that holds it."""
    found = images_below(root)
    names = (file.relative_to(root) for file in found if file.parent != root)
    entries = [
        Entry(str(root / name), name.parent.as_posix(), id_prefix + name.as_posix())
        for name in names
    ]
    if not entries:
        raise UserError(
            f"Found no class folders of images in {root}. "
            f"Expected {root / 'CLASS' / 'IMAGE.jpg'}, one folder a class."
        )
    if loose := len(found) - len(entries):
        warn(f"Ignoring {loose} images that lie in {root} itself and so have no class.")
    return entries


def assemble(train: list[Entry], test: list[Entry] | None) -> Dataset:
    """Number the classes in sorted order."""
    names = sorted({canonical(entry.class_name) for entry in train})
    label_of = {name: label for label, name in enumerate(names)}
    if unseen := sorted({canonical(entry.class_name) for entry in test or ()} - set(names)):
        raise UserError(
            f"These classes have test images but no training images: {', '.join(unseen[:10])}. "
            "Check the spelling and letter case of their names."
        )

    def examples(entries: list[Entry]) -> Examples:
        return Examples.of(
            Listed([entry.path for entry in entries]),
            [label_of[canonical(entry.class_name)] for entry in entries],
            [canonical(entry.id) for entry in entries],
        )

    return Dataset(tuple(names), examples(train), None if test is None else examples(test))


def choose_test(splits: dict[str, list[Entry]], source: Path) -> list[Entry] | None:
    """Of the splits that are not for training, the one to test on."""
    names = [name for name in TEST_NAMES if name in splits]
    if names[1:]:
        warn(f"Testing on the {names[0]} images in {source}, and not using {', '.join(names[1:])}.")
    return splits[names[0]] if names else None


def images_below(root: Path) -> list[Path]:
    """Files of other kinds are counted in a warning, or in the error if there is nothing else."""
    files = list(_walk(root, frozenset()))
    found = [file for file in files if _is_image(file)]
    others = Counter(file.suffix.lower() or "no extension" for file in files if not _is_image(file))
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(others.items()))
    if not found:
        raise UserError(f"There are no images in {root}{f', only: {kinds}' * bool(kinds)}.")
    if kinds:
        warn(f"Ignoring files in {root} that are not in a supported image format: {kinds}.")
    return found


def canonical(name: str) -> str:
    """macOS spells accents in file names with other code points than everyone else."""
    return unicodedata.normalize("NFC", name)


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterable[Path]:
    """Every visible file, following links but not in circles."""
    if (real := folder.resolve()) not in ancestors:
        for child in _visible(folder):
            yield from _walk(child, ancestors | {real}) if child.is_dir() else [child]


def _subfolders(folder: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in _visible(folder) if path.is_dir()}


def _named(folders: dict[str, Path], names: tuple[str, ...]) -> Path | None:
    return next((folders[name] for name in names if name in folders), None)


def holds_classes(folder: Path | None) -> bool:
    return folder is not None and bool(_subfolders(folder))


def _visible(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))
    return [folder / n for n in names if not n.startswith(".") and n.lower() not in _SYSTEM_NAMES]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS
