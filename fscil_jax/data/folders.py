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
TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # By preference.

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}


class Entry(NamedTuple):
    path: str
    class_name: str
    id: str


def read(root: Path) -> Dataset:
    folders = {path.name.lower(): path for path in _visible(root) if path.is_dir()}
    train = next((folders[name] for name in TRAIN_NAMES if name in folders), None)
    test = next((folders[name] for name in TEST_NAMES if name in folders), None)
    if len(folders) == 1 and not train and not any(map(_is_image, _visible(*folders.values()))):
        return read(*folders.values())  # The one wrapper folder that unpacking an archive leaves.
    if train and test:
        if unused := sorted(set(folders.values()) - {train, test}):
            warn(f"Using {train} and {test}, and not {', '.join(path.name for path in unused)}.")
        return assemble(scan(train, "train/"), scan(test, "test/"))
    if train and len(folders) == 1 and not any(map(_is_image, _visible(train))):
        return assemble(scan(train), None)
    return assemble(scan(root), None)  # Here "train" is a class, like "bus".


def scan(root: Path, id_prefix: str = "") -> list[Entry]:
    """Every image below `root`. Its class is the path of the folder that holds it."""
    if not root.is_dir():
        raise UserError(f"There is no folder {root}.")
    entries, loose, skipped = [], 0, Counter[str]()
    for folder, files in _walk(root, frozenset()):
        class_name = folder.relative_to(root).as_posix()
        for file in files:
            if file.suffix.lower() not in EXTENSIONS:
                skipped[file.suffix.lower() or "no extension"] += folder != root
            elif folder == root:
                loose += 1
            else:
                entries.append(Entry(str(file), class_name, f"{id_prefix}{class_name}/{file.name}"))
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted((+skipped).items()))
    if not entries:
        raise UserError(
            "Found no class folders of images in "
            f"{root}{f' (only files of other kinds: {kinds})' if kinds else ''}. "
            f"Expected {root / 'CLASS' / 'IMAGE.jpg'}, one folder a class."
        )
    if loose:
        warn(f"Ignoring {loose} images that lie in {root} itself and so have no class.")
    if kinds:
        warn(f"Ignoring files in {root} that are not in a supported image format: {kinds}.")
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
    return [file for _, files in _walk(root, frozenset()) for file in files if _is_image(file)]


def canonical(name: str) -> str:
    """macOS spells accents in file names with other code points than everyone else."""
    return unicodedata.normalize("NFC", name)


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterable[tuple[Path, list[Path]]]:
    """Like `os.walk`, following links but not in circles."""
    if (real := folder.resolve()) in ancestors:
        return
    children = _visible(folder)
    subfolders = {child for child in children if child.is_dir()}
    yield folder, [child for child in children if child not in subfolders]
    for subfolder in sorted(subfolders):
        yield from _walk(subfolder, ancestors | {real})


def _visible(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))
    return [folder / n for n in names if not n.startswith(".") and n.lower() not in _SYSTEM_NAMES]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS
