"""Shots that the user chose, for data that is no benchmark."""

from dataclasses import replace

import numpy as np

from fscil_jax.core import paths
from fscil_jax.core.errors import UserError
from fscil_jax.data.dataset import Dataset, Examples, Listed
from fscil_jax.data.protocol import Task
from fscil_jax.data.sources import spreadsheets
from fscil_jax.data.sources.entries import canonical


def read(given: str, dataset: Dataset) -> set[str]:
    """The ids of the images in a list, or in a folder's `session_K.txt` lists."""
    path = paths.expanded(given)
    files = sorted(path.glob("session_*.txt")) if path.is_dir() else [path]
    known = _by_endings(dataset.train)
    ids: set[str] = set()
    for file in files:
        for entry in spreadsheets.listed(file, file.parent):
            if len(found := known.get(canonical(entry.id), ())) != 1:
                fault = "could be several images" if found else "is not a training image"
                raise UserError(
                    f"{file} names {entry.id}, which {fault}. Name each shot as in "
                    f"{dataset.train.ids[0]}."
                )
            ids.update(found)
    if not ids:
        raise UserError(f"data.shot_lists names no images: {path} must list one a line.")
    return ids


def _by_endings(examples: Examples) -> dict[str, set[str]]:
    """Ids by their last names, and by those of their paths."""
    known: dict[str, set[str]] = {}
    for row, name in zip(examples.rows, examples.ids, strict=True):
        item = examples.source.items[row] if isinstance(examples.source, Listed) else None
        for path in (name, canonical(item)) if isinstance(item, str) else (name,):
            parts = path.split("/")
            for start in range(len(parts)):
                known.setdefault("/".join(parts[start:]), set()).add(name)
    return known


def select(tasks: list[Task], ids: set[str], shot: int | None) -> list[Task]:
    """A class with listed images trains on those alone. Every novel class must have some."""
    names, selected = [name for task in tasks for name in task.class_names], []
    for session, task in enumerate(tasks):
        listed = np.array([name in ids for name in task.train.ids])
        for label, positions in task.train.positions_by_class().items():
            count = listed[positions].sum()
            if session and (not count or shot not in (None, count)):
                raise UserError(
                    f"data.shot_lists names {count} images of the novel class {names[label]!r}. "
                    f"List {shot or 'some'}, or change protocol.shot or protocol.class_order."
                )
            listed[positions] |= not count
        selected.append(replace(task, train=task.train[listed]))
    return selected
