"""One pass over a folder and all below it. No file is opened."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fscil_jax.console import warn
from fscil_jax.data.images import EXTENSIONS
from fscil_jax.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}


@dataclass(eq=False)
class Folder:
    """`children` are the subfolders that have images somewhere below, and `bare` the others."""

    path: str
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    children: list["Folder"] = field(default_factory=list)
    bare: list["Folder"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return Path(self.path).name

    def walk(self, parts: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "Folder"]]:
        """Itself and each child below, with the names that lead there."""
        yield parts, self
        for child in self.children:
            yield from child.walk((*parts, child.name))

    def count(self) -> int:
        return sum(len(folder.images) for _, folder in self.walk())

    def other_kinds(self) -> Counter[str]:
        own = Counter(suffix(name) or "no extension" for name in self.others)
        for child in (*self.children, *self.bare):
            own.update(child.other_kinds())
        return own


def scan(root: str | os.PathLike[str], ancestors: frozenset[str] = frozenset()) -> Folder:
    """Hidden and system files are left out. Links are followed, but not in circles."""
    folder, real = Folder(os.fspath(root)), os.path.realpath(root)
    if real in ancestors:
        return folder
    with os.scandir(root) as listing:
        found = sorted((entry.name, entry.is_dir()) for entry in listing)
    for name, is_folder in found:
        if name.startswith(".") or name.lower() in _SYSTEM_NAMES:
            continue
        if is_folder:
            child = scan(f"{folder.path}{os.sep}{name}", ancestors | {real})
            (folder.children if child.images or child.children else folder.bare).append(child)
        else:
            (folder.images if suffix(name) in EXTENSIONS else folder.others).append(name)
    return folder


def scan_images(root: str | os.PathLike[str]) -> Folder:
    folder = scan(root)
    if not (folder.images or folder.children):
        kinds = _listed(folder.other_kinds())
        raise UserError(f"There are no images in {root}{f', only: {kinds}' * bool(kinds)}.")
    return folder


def warn_of_other_files(folder: Folder) -> None:
    kinds = Counter({k: n for k, n in folder.other_kinds().items() if k not in TABLE_SUFFIXES})
    if kinds:
        warn(
            f"Ignoring files in {folder.path} that are not in a supported image format: "
            f"{_listed(kinds)}."
        )


def images_below(root: Path) -> list[Path]:
    warn_of_other_files(top := scan_images(root))
    return sorted(Path(folder.path, name) for _, folder in top.walk() for name in folder.images)


def suffix(name: str) -> str:
    stem, _, ending = name.rpartition(".")
    return f".{ending.lower()}" if stem else ""


def _listed(kinds: Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
