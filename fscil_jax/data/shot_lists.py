"""The official shots (Tao et al. 2020): one file a session, naming its training images."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from fscil_jax.data.protocol import Task
from fscil_jax.data.sources import downloads, spreadsheets
from fscil_jax.data.sources.benchmarks import cifar_id
from fscil_jax.errors import UserError


class MismatchError(UserError):
    """The data or the protocol is not the one that the lists describe."""


@dataclass(frozen=True)
class ShotList:
    file: Path
    lines: dict[str, int]  # Where each image is named.
    official: bool


def read(benchmark: str, sessions: int, folder: str | None) -> list[ShotList]:
    """The first `sessions` lists, from the user's `folder` or else from their source."""
    shot_lists = []
    for number in range(1, sessions + 1):
        name = f"{benchmark}/session_{number}.txt"
        file = (
            downloads.shot_list(name)
            if folder is None
            else _within(Path(folder).expanduser(), name)
        )
        shot_lists.append(_parse(file, downloads.manifest()["shot_lists"]["checksums"].get(name)))
    return shot_lists


def select(tasks: list[Task], shot_lists: list[ShotList]) -> list[Task]:
    """Each task with exactly the training images that its list names."""
    known = {_name(image) for task in tasks for image in task.train.ids}
    selected = []
    for task, shots in zip(tasks, shot_lists, strict=True):
        names = [_name(image) for image in task.train.ids]
        if strays := shots.lines.keys() - set(names):
            image = min(strays, key=lambda name: (name not in known, shots.lines[name]))
            where = f"{shots.file} names {image} on line {shots.lines[image]}"
            if image in known:
                raise UserError(
                    f"{where}, which belongs to another session's class. "
                    "Check the list and the order of the classes."
                )
            raise MismatchError(f"{where}, which is not among the training images of these classes")
        train = task.train[np.array([name in shots.lines for name in names])]
        if empty := set(task.train.labels.tolist()) - set(train.labels.tolist()):
            name = task.class_names[min(empty) - task.train.labels.min()]
            raise UserError(f"{shots.file} names no image of the class {name!r}.")
        selected.append(replace(task, train=train))
    return selected


def _within(folder: Path, name: str) -> Path:
    for file in (folder / name, folder / PurePosixPath(name).name):
        if file.exists():
            return file
    source = downloads.manifest()["shot_lists"]["url"] + name
    raise UserError(f"data.shot_lists has no {file.name}. Save {source} as {file}.")


def _parse(file: Path, checksum: str | None) -> ShotList:
    entries: dict[str, int] = {}
    for line, text in spreadsheets.lines(file):
        if text.isdecimal() or spreadsheets.is_image_name(text):
            entries.setdefault(text.replace("\\", "/"), line)
        elif entries:  # Before the first entry it is a title.
            raise UserError(
                f"Line {line} of {file} is neither an index nor an image's name: {text!r}."
            )
    # Of the entries and not of the file, so that saving it on Windows leaves it official.
    digest = hashlib.sha256("".join(f"{entry}\n" for entry in entries).encode()).hexdigest()
    lines = {
        cifar_id(int(entry)) if entry.isdecimal() else _name(entry): line
        for entry, line in entries.items()
    }
    return ShotList(file, lines, official=checksum == f"sha256:{digest}")


def _name(path: str) -> str:
    return path.rpartition("/")[2]
