"""miniImageNet, as FSCIL splits it or as episodic few-shot learning does.

The latter gives train, val and test 64, 16 and 20 classes of their own. Those are pooled here,
and `data.official` then applies FSCIL's split by file name.
"""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from fscil_jax.data.dataset import Dataset
from fscil_jax.data.sources import folders, roles, spreadsheets, tree
from fscil_jax.data.sources.entries import Entry, assemble
from fscil_jax.data.sources.layout import Layout

_WORDNET_ID = re.compile(r"n\d{8}")


def read(root: Path) -> Dataset | None:
    """None if `root` is in neither layout."""
    parts = _from_csvs(root) or _from_folders(root)
    classes = [{entry.class_name for entry in part} for part in parts.values()]
    pooled = set[str]().union(*classes)
    # Elsewhere, splits without a common class are more likely misspelt than meant.
    disjoint = len(parts) > 1 and len(pooled) == sum(map(len, classes))
    if disjoint and all(map(_WORDNET_ID.fullmatch, pooled)):
        entries = (entry for part in parts.values() for entry in part)
        return assemble([e._replace(id=PurePosixPath(e.id).name) for e in entries], None)
    if (root / "split/train.csv").is_file() and "test" in parts:
        return assemble(parts["train"], parts["test"])
    return None


def _from_csvs(root: Path) -> dict[str, list[Entry]]:
    tables = root / "split" if (root / "split/train.csv").is_file() else root
    if tables == root and not (root / "images").is_dir():
        return {}
    return {
        name: spreadsheets.listed(file, root / "images")
        for name, file in _splits(
            file for file in tables.iterdir() if file.suffix.lower() == ".csv"
        )
        if file.parent != root or _WORDNET_ID.search(file.read_text(errors="replace"))
    }


def _from_folders(root: Path) -> dict[str, list[Entry]]:
    found = dict(_splits(filter(Path.is_dir, root.iterdir())))
    classes = [{c.name for c in folder.glob("n*") if c.is_dir()} for folder in found.values()]
    pooled = set[str]().union(*classes)
    if len(found) < 2 or not all(classes) or len(pooled) < sum(map(len, classes)):
        return {}  # Spares any other layout a second scan.
    return {
        name: [e for e in folders.in_folder(tree.scan(folder), Layout()) if e.class_name]
        for name, folder in found.items()
    }


def _splits(paths: Iterable[Path]) -> Iterable[tuple[str, Path]]:
    names = (*roles.TRAIN_NAMES, *roles.TEST_NAMES)
    return ((path.stem.lower(), path) for path in sorted(paths) if path.stem.lower() in names)
