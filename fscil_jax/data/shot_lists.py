"""Shots that a list names: the official ones (Tao et al. 2020), or a user's own."""

import csv
import hashlib
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from fscil_jax.core import paths
from fscil_jax.core.errors import UserError
from fscil_jax.core.resources import THIRD_PARTY
from fscil_jax.data.dataset import Dataset, Examples, Listed
from fscil_jax.data.protocol import Task
from fscil_jax.data.sources import downloads, spreadsheets
from fscil_jax.data.sources.benchmarks import cifar_id
from fscil_jax.data.sources.entries import canonical
from fscil_jax.data.sources.tree import is_image_name

CIFAR_SHOTS = THIRD_PARTY / "cifar100_shots.csv"


class MismatchError(UserError):
    """The data or the protocol is not the one that the lists describe."""


@dataclass(frozen=True)
class ShotList:
    """`lines` says where each image is named, by its `file_key`. None stands for every image."""

    file: Path
    lines: dict[str, int] | None
    official: bool


def read(benchmark: str, sessions: int, folder: str | None) -> list[ShotList]:
    """The first `sessions` lists, from the user's `folder` or else from their source."""
    shipped = _cifar_lists(CIFAR_SHOTS) if benchmark == "cifar100" else {}
    shot_lists = []
    for session in range(sessions):
        name, known = f"{benchmark}/session_{session + 1}.txt", shipped.get(session)
        file = None if known and folder is None else downloads.official_list(name, folder)
        if file:
            given = _parse(file, downloads.manifest()["shot_lists"]["checksums"].get(name))
            same = known and (given.lines or {}).keys() == (known.lines or {}).keys()
            # CIFAR's first list is of every base image, by indices that a folder copy has lost.
            whole = known and given.official and session == 0
            official = bool(same or given.official)
            shot_lists.append(ShotList(file, None if whole else given.lines, official))
        elif known and (folder is None or session == 0):
            shot_lists.append(known)
        else:
            raise downloads.missing_list(name, folder)
    return shot_lists


def select(tasks: list[Task], shot_lists: list[ShotList]) -> list[Task]:
    """Each task with exactly the training images that its list names."""
    keys = [np.array([file_key(image) for image in task.train.ids]) for task in tasks]
    known = {key for of_task in keys for key in of_task}
    selected = []
    for task, own, shots in zip(tasks, keys, shot_lists, strict=True):
        if (lines := shots.lines) is None:
            selected.append(task)
            continue
        if strays := lines.keys() - set(own):
            image = min(strays, key=lambda name: (name not in known, lines[name]))
            where = f"{shots.file} names {image} on line {lines[image]}"
            if image in known:
                raise UserError(
                    f"{where}, which belongs to another session's class. "
                    "Check the list and the order of the classes."
                )
            raise MismatchError(
                f"{where}, which is not among the training images of these classes. This copy's "
                f"are named like {task.train.ids[0]}"
            )
        chosen = np.flatnonzero([key in lines for key in own])
        if all(re.fullmatch(r"train_\d+", key) for key in own[chosen]):
            # A shot's place decides its augmentation, which must be the same in every copy.
            chosen = chosen[np.lexsort((own[chosen], task.train.labels[chosen]))]
        train = task.train[chosen]
        if empty := set(task.train.labels.tolist()) - set(train.labels.tolist()):
            name = task.class_names[min(empty) - task.train.labels.min()]
            raise UserError(f"{shots.file} names no image of the class {name!r}.")
        selected.append(replace(task, train=train))
    return selected


def file_key(path: str) -> str:
    """What copies of an image have in common. For a shot of CIFAR's, that is its index."""
    stem = _stem(path)
    return _cifar_indices(CIFAR_SHOTS).get(stem, stem)


def _stem(path: str) -> str:
    name = path.rpartition("/")[2].lower()
    return name.rpartition(".")[0] or name


@cache
def _cifar_indices(file: Path) -> dict[str, str]:
    rows = csv.DictReader(file.read_text().splitlines())
    return {_stem(row["file"]): cifar_id(int(row["index"])) for row in rows}


def _cifar_lists(file: Path) -> dict[int, ShotList]:
    lines: dict[int, dict[str, int]] = {}
    for line, row in enumerate(csv.DictReader(file.read_text().splitlines()), start=2):
        lines.setdefault(int(row["session"]), {})[cifar_id(int(row["index"]))] = line
    return {s: ShotList(file, lines.get(s), official=True) for s in (0, *lines)}


def _parse(file: Path, checksum: str | None) -> ShotList:
    entries: dict[str, int] = {}
    for line, text in spreadsheets.lines(file):
        if text.isdecimal() or is_image_name(text):
            entries.setdefault(text.replace("\\", "/"), line)
        elif entries:  # Before the first entry it is a title.
            raise UserError(
                f"Line {line} of {file} is neither an index nor an image's name: {text!r}."
            )
    # Of the entries and not of the file, so that saving it on Windows leaves it official.
    digest = hashlib.sha256("".join(f"{entry}\n" for entry in entries).encode()).hexdigest()
    lines = {
        cifar_id(int(entry)) if entry.isdecimal() else file_key(entry): line
        for entry, line in entries.items()
    }
    return ShotList(file, lines, official=checksum == f"sha256:{digest}")


def read_own(given: str, dataset: Dataset) -> set[str]:
    """The ids of the images in a list, or in a folder's `session_K.txt` lists."""
    path = paths.expanded(given)
    files = sorted(path.glob("session_*.txt")) if path.is_dir() else [path]
    known = _by_endings(dataset.train)
    ids: set[str] = set()
    for file in files:
        for entry in spreadsheets.listed(file, file.parent, label_column="none"):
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


def select_own(tasks: list[Task], ids: set[str], shot: int | None) -> list[Task]:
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
