"""One pass over a folder and all below it. No file is opened."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePath

from fscil_jax.core.console import warn
from fscil_jax.core.errors import UserError
from fscil_jax.data.images import EXTENSIONS

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")

# What file managers, editors and version control leave behind.
_LITTER = re.compile(
    r"__macosx|(eh)?thumbs\.db|desktop\.ini|@eadir|\$recycle\.bin|icon\r|\._.*|\.~lock.*"
    r"|\.(ds_store|appledouble|spotlight-v100|fseventsd|temporaryitems|d?trash.*|.*thumb.*|comments"
    r"|picasaoriginals|stfolder|stversions|git|hg|svn|dvc|cache|huggingface|github|idea|vscode"
    r"|venv|ipynb_checkpoints)",
    re.IGNORECASE,
)


@dataclass(eq=False)
class Folder:
    """`children` are the subfolders that have images somewhere below, and `bare` the others.

    `hidden` names the files and folders that begin with a dot, and are not known to be litter.
    Those set `aside` are no part of the data, but their other files still count.
    """

    path: str
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    children: list["Folder"] = field(default_factory=list)
    bare: list["Folder"] = field(default_factory=list)
    aside: list["Folder"] = field(default_factory=list)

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

    def set_aside(self, unwanted: Callable[["Folder", "Folder"], bool]) -> list["Folder"]:
        """Each folder below for which `unwanted(its parent, it)` holds."""
        found = []
        for _, folder in self.walk():
            found += (own := [child for child in folder.children if unwanted(folder, child)])
            folder.children = [child for child in folder.children if child not in own]
            folder.aside += own
        return found

    def other_files(self, *, hidden: bool = False) -> Iterator[Path]:
        """Every file below that is not an image, but for those of runs that were saved there."""
        if "run.json" in self.others and not self.count():
            return
        yield from (Path(self.path, name) for name in self.others)
        for path in (Path(self.path, name) for name in self.hidden if hidden):
            if path.is_dir():
                yield from scan(path).other_files(hidden=True)
            elif not is_image_name(path.name):
                yield path
        for child in (*self.children, *self.bare, *self.aside):
            yield from child.other_files(hidden=hidden)


def scan(
    root: str | os.PathLike[str],
    ignore: Sequence[str] = (),
    ancestors: frozenset[str] = frozenset(),
) -> Folder:
    """Litter and what matches `ignore` are left out. Links are followed, but not in circles."""
    folder, real = Folder(os.fspath(root)), os.path.realpath(root)
    if real in ancestors:
        return folder
    with os.scandir(root) as listing:
        found = sorted((entry.name, entry.is_dir()) for entry in listing)
    if ancestors and {("sweep.csv", False), ("sweep.tex", False)} <= set(found):
        return folder  # A sweep of this library's, whose plot is no image of a class.
    for name, is_folder in found:
        path = f"{folder.path}{os.sep}{name}"
        if _LITTER.fullmatch(name) or (ignore and matches(path, ignore)):
            continue
        if name.startswith("."):
            folder.hidden.append(name)
        elif is_folder:
            child = scan(path, ignore, ancestors | {real})
            (folder.children if child.images or child.children else folder.bare).append(child)
        else:
            (folder.images if is_image_name(name) else folder.others).append(name)
    return folder


def is_empty(path: str) -> bool:
    names = (name for _, _, files in os.walk(path) for name in files)
    return all(map(_LITTER.fullmatch, names))


def matches(path: str | PurePath, patterns: Sequence[str]) -> bool:
    """Each pattern is compared with the path's last names."""
    return any(PurePath(path).match(pattern) for pattern in patterns if PurePath(pattern).parts)


def with_images(folder: Folder) -> Folder:
    if not (folder.images or folder.children):
        kinds = _other_kinds(folder)
        raise UserError(
            f"There are no images in {folder.path}{f', only: {kinds}' if kinds else ''}."
        )
    return folder


def images_below(root: Path) -> list[Path]:
    top = with_images(scan(root))
    if kinds := _other_kinds(top, TABLE_SUFFIXES):
        warn(f"Ignoring files in {root} that are not in a supported image format: {kinds}.")
    return sorted(Path(folder.path, name) for _, folder in top.walk() for name in folder.images)


def suffix(name: str) -> str:
    stem, _, ending = name.rpartition(".")
    return f".{ending.lower()}" if stem else ""


def is_image_name(name: str) -> bool:
    return suffix(name) in EXTENSIONS


def is_list_name(name: str) -> bool:
    """CoOp's split files are the only JSON whose meaning is known."""
    return suffix(name) in TABLE_SUFFIXES or fnmatch(name, "split_zhou_*.json")


def _other_kinds(folder: Folder, but: Sequence[str] = ()) -> str:
    kinds = Counter(suffix(file.name) or "no extension" for file in folder.other_files())
    return ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()) if kind not in but)
